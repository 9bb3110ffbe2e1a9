// The tree of a thread's checkpoints, beside the one that is chosen.

import { get, path } from "./api.js";
import { checkpointView } from "./checkpoint.js";
import { attempt } from "./dialogs.js";
import { button, empty, h, show, withArrowKeys } from "./dom.js";
import { moment } from "./format.js";
import { lanesOf } from "./lanes.js";
import { link, onPlace, place } from "./router.js";
import { listen } from "./thread.js";
import { serial } from "./timing.js";
import { showFailure } from "./trouble.js";

const PAGE = 50;
const SOURCES = { input: "Input", update: "State edited", fork: "Fork" };

const nameOf = (step) =>
  SOURCES[step.source] ??
  (step.nodes.map((node) => (node === "__start__" ? "Start" : node)).join(", ") || "Step");

export function historyView(thread, signal) {
  const list = withArrowKeys(h("ol"));
  const more = button("Show older", attempt(older), { class: "plain" });
  const tree = h("nav", { class: "tree", "aria-label": "Checkpoints" }, list, more);
  const detail = h("section", {
    class: "scroll checkpoint",
    "aria-label": "Checkpoint",
    tabindex: 0,
  });
  const view = h("div", { class: "history" });
  const url = path`api/console/threads/${thread.id}/checkpoints?limit=${PAGE}`;
  let steps = [];
  let chosen = null;

  function draw() {
    if (!steps.length)
      return show(view, empty("No history yet", "Each step of a run leaves a checkpoint here."));
    const focused =
      list.contains(document.activeElement) && document.activeElement.getAttribute("data-id");
    const lanes = lanesOf(steps);
    show(
      list,
      steps.map((step, index) =>
        h(
          "li",
          {},
          h(
            "a",
            { href: link(thread.id, "history", step.checkpoint_id), "data-id": step.checkpoint_id },
            lanes[index],
            h("span", { class: "title" }, nameOf(step)),
            index === 0 && h("span", { class: "tag" }, "latest"),
            h("span", { class: "faint", title: moment(step.created_at) }, `step ${step.step}`),
          ),
        ),
      ),
    );
    if (!view.contains(tree)) show(view, tree, detail);
    [...list.querySelectorAll("a")].find((anchor) => anchor.dataset.id === focused)?.focus();
    choose();
  }

  function choose() {
    const id = place().checkpoint ?? steps[0]?.checkpoint_id;
    if (signal.aborted || !steps.length) return;
    for (const anchor of list.querySelectorAll("a"))
      anchor.ariaCurrent = anchor.dataset.id === id ? "true" : null;
    if (chosen?.id === id) return;
    chosen?.life.abort();
    chosen = { id, life: new AbortController() };
    checkpointView(thread, id, AbortSignal.any([signal, chosen.life.signal])).then(
      (parts) => show(detail, parts),
      showFailure(detail, "This checkpoint cannot be read"),
    );
  }

  async function older() {
    const page = await get(url + path`&before=${steps.at(-1).checkpoint_id}`, signal);
    steps.push(...page);
    more.hidden = page.length < PAGE;
    draw();
  }

  const load = serial(async () => {
    const page = await get(url, signal);
    const joint = steps.findIndex((step) => step.checkpoint_id === page.at(-1)?.checkpoint_id);
    if (joint < 0) more.hidden = page.length < PAGE;
    steps = joint < 0 ? page : [...page, ...steps.slice(joint + 1)];
    draw();
  });
  const refresh = () => load().catch(showFailure(view, "The history cannot be read"));

  listen(thread, "facts", refresh, signal);
  onPlace(choose, signal);
  refresh();
  return view;
}
