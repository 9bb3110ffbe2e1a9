// One thread: its heading and actions, and the view of it that the address names.

import { composer } from "./composer.js";
import { conversation } from "./conversation.js";
import { ask, attempt, report, toast } from "./dialogs.js";
import { empty, field, h, iconButton, show } from "./dom.js";
import { bytes, titleOf } from "./format.js";
import { graphView } from "./graph.js";
import { historyView } from "./history.js";
import { go, link, onPlace, place } from "./router.js";
import { storageView } from "./storage.js";
import { createThread, listen, news, Thread, tell } from "./thread.js";
import { statusMark } from "./thread-list.js";
import { conflict, degraded } from "./trouble.js";
import { threadUsage } from "./usage.js";

const VIEWS = new Map([
  ["conversation", { name: "Conversation", make: conversation }],
  ["history", { name: "History", make: historyView }],
  ["graph", { name: "Graph", make: graphView }],
  ["storage", { name: "Storage", make: storageView, needsNoState: true }],
]);

/** With no thread open, the first message makes one. */
export function startPage(menu, signal) {
  document.title = "deerflow console";
  let id = null;
  const form = composer(null, signal, async (send) => {
    const thread = new Thread((id ??= await createThread()), signal);
    try {
      await send(thread);
    } catch (error) {
      // Only a refusal says that no turn has begun. A thread that stays takes the next try.
      if (error.status)
        await thread.delete().then(
          () => (id = null),
          () => {},
        );
      throw error;
    }
    go(link(id));
  });
  return [
    h("header", { class: "heading narrow-only" }, menu),
    h(
      "div",
      { class: "view start" },
      empty("Start a thread", "Write below, or open one from the list."),
      form,
    ),
  ];
}

export function threadPage(id, menu, signal) {
  const thread = new Thread(id, signal);
  const title = h("h1", { dir: "auto" });
  const facts = h("p", { class: "facts" });
  const actions = h("div", { class: "actions" });
  const tabs = h("nav", { class: "tabs", "aria-label": "Views" });
  const banner = h("div", { class: "banner" });
  const body = h("div", { class: "view" });
  let shown = null;
  let isDeleting = false;

  function drawHeading() {
    const { status, graph_id: graph, mode, bytes: size } = thread.facts;
    document.title = `${titleOf(thread.facts)} · deerflow`;
    show(title, titleOf(thread.facts));
    show(
      facts,
      statusMark(status),
      [graph, `${mode} mode`, bytes(size)].map((fact) => fact && h("span", {}, fact)),
      threadUsage(thread.facts),
    );
    show(banner, thread.facts.degraded && degraded(thread));
    if (tabs.hasChildNodes()) return;
    show(
      tabs,
      [...VIEWS].map(([key, view]) => h("a", { href: link(id, key), "data-view": key }, view.name)),
    );
    show(
      actions,
      iconButton("edit", "Rename", () => rename(thread)),
      iconButton(
        "download",
        "Export",
        attempt(async () => download(await thread.export())),
      ),
      iconButton("trash", "Delete", confirmDelete),
    );
  }

  function drawView() {
    if (!thread.facts || place().id !== id) return;
    const key = VIEWS.has(place().view) ? place().view : "conversation";
    const make =
      thread.facts.conflict && !VIEWS.get(key).needsNoState ? conflict : VIEWS.get(key).make;
    for (const tab of tabs.children) tab.ariaCurrent = tab.dataset.view === key ? "page" : null;
    if (shown?.make === make) return;
    shown?.life.abort();
    shown = { make, life: new AbortController() };
    show(body, make(thread, AbortSignal.any([signal, shown.life.signal])));
  }

  const confirmDelete = () =>
    ask({
      title: "Delete this thread?",
      body: h(
        "p",
        {},
        `“${titleOf(thread.facts)}” and all of its history will be deleted for good.`,
      ),
      action: "Delete",
      kind: "danger",
      async submit() {
        isDeleting = true;
        await thread.delete().catch((error) => {
          isDeleting = false;
          throw error;
        });
        go(link(), { replace: true });
      },
    });

  function failed(error) {
    if (signal.aborted || isDeleting) return;
    if (!thread.facts)
      show(
        body,
        empty(
          error.status === 404 ? "No such thread" : "This thread cannot be read",
          error.message,
        ),
      );
    else if (error.status === 404) gone();
    else report(error);
  }

  function gone() {
    toast(`“${titleOf(thread.facts ?? { thread_id: id })}” has been deleted.`);
    go(link(), { replace: true });
  }

  const refresh = () => thread.refresh().catch(failed);
  listen(thread, "facts", drawHeading, signal);
  listen(thread, "facts", drawView, signal);
  listen(news, "missed", refresh, signal);
  listen(
    news,
    "event",
    (event) => {
      if (event.thread_id !== id || isDeleting) return;
      if (event.type === "thread.deleted") return gone();
      tell(thread, "event", event);
      refresh();
    },
    signal,
  );
  onPlace(drawView, signal);
  refresh();
  return [
    h("header", { class: "heading" }, menu, h("div", { class: "names" }, title, facts), actions),
    tabs,
    banner,
    body,
  ];
}

function rename(thread) {
  const input = h("input", { value: thread.facts.title, dir: "auto" });
  ask({
    title: "Rename this thread",
    body: field("Title", input, "Leave it empty to use the first prompt."),
    action: "Save",
    submit: () => thread.rename(input.value),
  });
  input.select();
}

function download(file) {
  const href = URL.createObjectURL(file);
  h("a", { href, download: file.name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
