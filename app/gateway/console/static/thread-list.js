// The list of threads: its pages, its search, and keeping it current.

import { post } from "./api.js";
import { attempt, report } from "./dialogs.js";
import { arrange, button, h, memo, show, withArrowKeys } from "./dom.js";
import { ago, bytes, moment, statusName, titleOf } from "./format.js";
import { link, onPlace, place } from "./router.js";
import { listen, news } from "./thread.js";
import { serial, sleep } from "./timing.js";

const PAGE = 30;
const SEARCH = "api/console/threads";
const PAUSE_MILLISECONDS = 250;

export const statusMark = (status) => h("span", { class: `status ${status}` }, statusName(status));

const item = (thread) =>
  h(
    "li",
    {},
    h(
      "a",
      { href: link(thread.thread_id), "data-id": thread.thread_id },
      h("span", { class: thread.title ? "title" : "title faint", dir: "auto" }, titleOf(thread)),
      h(
        "time",
        { datetime: thread.updated_at, title: `Last activity: ${moment(thread.updated_at)}` },
        ago(thread.updated_at),
      ),
      h(
        "span",
        { class: "facts" },
        statusMark(thread.status),
        h("span", {}, thread.mode),
        h("span", {}, bytes(thread.bytes)),
      ),
    ),
  );

export function threadList() {
  const threads = new Map();
  const stale = new Set();
  /** For each page that is on its way, the threads that have changed since it was asked for. */
  const loading = new Set();
  let made = memo();
  let next = null;
  let search = new AbortController();

  const text = h("input", {
    type: "search",
    id: "search",
    placeholder: "Search",
    "aria-label": "Search threads",
    maxlength: 200,
    oninput: restart,
  });
  const status = h(
    "select",
    { "aria-label": "Status", onchange: restart },
    h("option", { value: "" }, "All"),
    ["busy", "interrupted", "error", "idle"].map((value) =>
      h("option", { value }, statusName(value)),
    ),
  );
  const list = withArrowKeys(h("ul"));
  const end = h("div", { class: "list-end" });
  const find = (more) =>
    post(SEARCH, { text: text.value.trim(), status: status.value || null, ...more }, search.signal);

  function draw() {
    const focused =
      list.contains(document.activeElement) && document.activeElement.getAttribute("data-id");
    const sorted = [...threads.values()].sort(
      (a, b) => a.rank - b.rank || (a.updated_at < b.updated_at ? 1 : -1),
    );
    arrange(
      list,
      sorted.map((thread) =>
        made(thread.thread_id, [thread, ago(thread.updated_at)], () => item(thread)),
      ),
    );
    for (const anchor of list.querySelectorAll("a")) {
      anchor.ariaCurrent = anchor.dataset.id === place().id ? "page" : null;
      if (anchor.dataset.id === focused) anchor.focus();
    }
    const nothing = text.value || status.value ? "No thread matches." : "No threads yet.";
    arrange(end, next !== null ? [more] : threads.size ? [] : [h("p", {}, nothing)]);
  }

  async function load(offset) {
    // A page may arrive after a change that is newer than it.
    const overtaken = new Set();
    loading.add(overtaken);
    const page = await find({ offset, limit: PAGE }).finally(() => loading.delete(overtaken));
    overtaken.forEach(changed);
    if (!offset) {
      threads.clear();
      made = memo();
    }
    for (const thread of page.threads) threads.set(thread.thread_id, thread);
    next = page.next;
    show(more, text.value && page.threads.length < PAGE ? "Search older threads" : "Show more");
    draw();
  }

  async function restart() {
    search.abort();
    const { signal } = (search = new AbortController());
    if (text.value) await sleep(PAUSE_MILLISECONDS / 2);
    if (!signal.aborted) await load(0).catch(report);
  }

  const update = serial(async () => {
    const ids = [...stale];
    stale.clear();
    if (ids.length > PAGE) await restart();
    else if (ids.length) {
      const found = (await find({ ids, limit: PAGE })).threads;
      const before = threads.size;
      for (const id of ids) threads.delete(id);
      for (const thread of found) threads.set(thread.thread_id, thread);
      // What has gone from the list has moved the next page up.
      if (next !== null) next = Math.max(1, next - Math.max(0, before - threads.size));
      draw();
    }
    await sleep(PAUSE_MILLISECONDS);
  });

  function changed(id) {
    for (const ids of [stale, ...loading]) ids.add(id);
    update().catch(report);
  }

  const more = button(
    "",
    attempt(() => load(next)),
    { class: "plain" },
  );
  listen(news, "event", (event) => changed(event.thread_id));
  listen(news, "changed", changed);
  listen(news, "missed", restart);
  onPlace(draw);
  setInterval(draw, 30_000);
  restart();
  return [
    h("search", {}, text, status),
    h("nav", { class: "threads", "aria-label": "Threads" }, list, end),
  ];
}
