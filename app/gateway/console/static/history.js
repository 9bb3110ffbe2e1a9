// The tree of a thread's checkpoints, or of a subgraph's, beside the one that is chosen.

import { get, path } from "./api.js";
import { checkpointView } from "./checkpoint.js";
import { attempt } from "./dialogs.js";
import { button, empty, h, show, withArrowKeys } from "./dom.js";
import { moment } from "./format.js";
import { lanesOf } from "./lanes.js";
import { link, onPlace, place } from "./router.js";
import { breadcrumbs, perSubgraph } from "./subgraphs.js";
import { counted, onProgress } from "./tasks.js";
import { serial } from "./timing.js";
import { showFailure } from "./trouble.js";

const PAGE = 50;
const LONG_PAGE = 200;
const SOURCES = { input: "Input", update: "State edited", fork: "Fork" };

const nameOf = (step) => SOURCES[step.source] ?? (counted(step.nodes) || "Step");

/** The inner node comes first, since a row has little room. */
const placeOf = (nodes) =>
  nodes.at(-1) + (nodes.length > 1 ? ` in ${nodes.slice(0, -1).join(" › ")}` : "");

export const historyView = (thread, signal) =>
  perSubgraph(signal, (ns, life) => checkpointsOf(thread, ns, life));

function row(href, step, lane, isLatest) {
  const failed = counted(step.failed.map(placeOf));
  return h(
    "li",
    {},
    h(
      "a",
      { href, "data-id": step.checkpoint_id },
      lane,
      h(
        "span",
        { class: "names" },
        h("span", { class: "title", title: nameOf(step) }, nameOf(step)),
        failed && h("span", { class: "preview failed", title: failed }, `Failed: ${failed}`),
      ),
      isLatest && h("span", { class: "tag" }, "latest"),
      h("span", { class: "faint", title: moment(step.created_at) }, `step ${step.step}`),
    ),
  );
}

function checkpointsOf(thread, ns, signal) {
  const list = withArrowKeys(h("ol"));
  const more = button("Show older", attempt(showOlder), { class: "plain" });
  const tree = h("nav", { class: "tree", "aria-label": "Checkpoints" }, list, more);
  const detail = h("section", {
    class: "scroll checkpoint",
    "aria-label": "Checkpoint",
    tabindex: 0,
  });
  const view = h("div", { class: "history" });
  const linkOut = (outer) => link(thread.id, "history", steps[0]?.parents[outer], outer);
  const url = path`api/console/threads/${thread.id}/checkpoints?ns=${ns}`;
  let steps = [];
  let drawn = null;
  let chosen = null;
  const trail = breadcrumbs(ns, linkOut);

  const anchorOf = (id) => [...list.querySelectorAll("a")].find((each) => each.dataset.id === id);

  function draw() {
    if (!steps.length)
      return show(view, empty("No history yet", "Each step of a run leaves a checkpoint here."));
    if (!view.contains(tree)) show(view, tree, detail);
    if (drawn === JSON.stringify(steps)) return;
    if (trail && !drawn) show(trail, [...breadcrumbs(ns, linkOut).children]);
    drawn = JSON.stringify(steps);
    const focused =
      list.contains(document.activeElement) && document.activeElement.getAttribute("data-id");
    const lanes = lanesOf(steps);
    const href = (step) => link(thread.id, "history", step.checkpoint_id, ns);
    show(
      list,
      steps.map((step, index) => row(href(step), step, lanes[index], index === 0)),
    );
    anchorOf(focused)?.focus({ preventScroll: true });
  }

  /** With no checkpoint in the address, the view follows the latest. */
  function choose() {
    const id = place().checkpoint ?? steps[0]?.checkpoint_id;
    if (signal.aborted || !steps.length) return;
    const anchor = anchorOf(id);
    list.querySelector("[aria-current]")?.removeAttribute("aria-current");
    anchor?.setAttribute("aria-current", "true");
    if (chosen?.id === id) return;
    if (place().checkpoint) anchor?.scrollIntoView({ block: "nearest" });
    chosen?.life.abort();
    chosen = { id, life: new AbortController() };
    const isLatest = () => id === steps[0].checkpoint_id;
    checkpointView(
      thread,
      { ns, id, isLatest },
      AbortSignal.any([signal, chosen.life.signal]),
    ).then((parts) => show(detail, parts), showFailure(detail, "This checkpoint cannot be read"));
  }

  async function readOlder(limit) {
    const before = steps.at(-1).checkpoint_id;
    const page = await get(url + path`&limit=${limit}&before=${before}`, signal);
    if (before !== steps.at(-1).checkpoint_id) return; // the list has been read anew
    steps.push(...page);
    more.hidden = page.length < limit;
  }

  async function showOlder() {
    const last = steps.at(-1).checkpoint_id;
    await readOlder(PAGE);
    draw();
    choose();
    if (more.hidden) anchorOf(last)?.focus();
  }

  /** Ids grow with time, so the list has gone far enough once it is past the one in the address. */
  async function reachChosen() {
    const isFurther = (id) => id && steps.length && id < steps.at(-1).checkpoint_id;
    while (!more.hidden && isFurther(place().checkpoint)) await readOlder(LONG_PAGE);
    draw();
    choose();
  }

  const load = serial(async () => {
    const page = await get(url + path`&limit=${PAGE}`, signal);
    const joint = steps.findIndex((step) => step.checkpoint_id === page.at(-1)?.checkpoint_id);
    if (joint < 0) more.hidden = page.length < PAGE;
    steps = joint < 0 ? page : [...page, ...steps.slice(joint + 1)];
    await reachChosen();
  });
  const refresh = () => load().catch(showFailure(view, "The history cannot be read"));

  onProgress(thread, refresh, signal);
  onPlace(() => (anchorOf(place().checkpoint) ? choose() : refresh()), signal);
  refresh();
  return [trail, view];
}
