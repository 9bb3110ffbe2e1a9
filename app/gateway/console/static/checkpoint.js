// One checkpoint: how it differs from its parent, its state, and going on from it.

import { get, path } from "./api.js";
import { attempt } from "./dialogs.js";
import { button, h } from "./dom.js";
import { moment } from "./format.js";
import { jsonView } from "./json-view.js";
import { go, link } from "./router.js";
import { editState } from "./state-editor.js";
import { listen } from "./thread.js";

const pathName = (steps) =>
  steps
    .map((step, index) => (typeof step === "number" ? `[${step}]` : index ? `.${step}` : step))
    .join("");

const change = ({ change: kind, path: steps, value }) =>
  h(
    "li",
    { class: kind },
    h("span", { class: "sign", role: "img", "aria-label": kind }, kind === "added" ? "+" : "−"),
    h("code", {}, pathName(steps)),
    jsonView(value, 0),
  );

export async function checkpointView(thread, id, signal) {
  const [state, { changes, truncated }] = await Promise.all([
    get(path`threads/${thread.id}/state/${id}`, signal),
    get(path`api/console/threads/${thread.id}/checkpoints/${id}/changes`, signal),
  ]);
  const runFromHere = async () => {
    await thread.run({ checkpoint: { checkpoint_id: id } });
    go(link(thread.id));
  };
  const edit = button(
    "Edit state",
    attempt(() => editState(thread, state)),
    { symbol: "edit" },
  );
  const run = button("Run from here", attempt(runFromHere), {
    symbol: "play",
    class: "primary",
    title: state.next.length
      ? "The run makes a new branch"
      : "Nothing is left to run at this checkpoint",
  });
  const enable = () => {
    edit.disabled = !thread.isWritable || !thread.assistant;
    run.disabled = edit.disabled || !state.next.length;
  };
  listen(thread, "facts", enable, signal);
  enable();
  const failed = state.tasks.filter((task) => task.error);
  return [
    h(
      "header",
      {},
      h(
        "div",
        { class: "names" },
        h("h2", {}, `Step ${state.metadata?.step}`),
        h(
          "p",
          { class: "facts" },
          h("span", {}, moment(state.created_at)),
          !thread.facts.degraded &&
            h(
              "span",
              {},
              state.next.length ? `next: ${state.next.join(", ")}` : "nothing runs next",
            ),
        ),
      ),
      h("div", { class: "actions" }, edit, run),
    ),
    failed.map((task) =>
      h(
        "div",
        { class: "card failure" },
        h("h3", {}, `${task.name} failed`),
        h("pre", {}, task.error),
      ),
    ),
    h("h3", {}, "Changes from its parent"),
    changes.length
      ? h("ul", { class: "changes" }, changes.map(change))
      : h("p", { class: "faint" }, "The state is the same."),
    truncated && h("p", { class: "faint" }, `These are the first ${changes.length} changes.`),
    h("h3", {}, "State"),
    h("div", { class: "box state" }, jsonView(state.values, 2)),
    state.interrupts.length > 0 && [
      h("h3", {}, "Interrupts"),
      h("div", { class: "box" }, jsonView(state.interrupts, 3)),
    ],
    h("h3", {}, "Metadata"),
    h("div", { class: "box" }, jsonView({ checkpoint_id: id, ...state.metadata })),
  ];
}
