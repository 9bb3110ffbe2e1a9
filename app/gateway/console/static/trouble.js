// What is wrong with a thread, and what can be done about it.

import { attempt } from "./dialogs.js";
import { button, empty, h, show } from "./dom.js";

/** The server's messages put commands in backticks. */
const withCode = (text) =>
  text.split("`").map((part, index) => (index % 2 ? h("code", {}, part) : part));

export function conflict(thread) {
  const convert = button(
    "Convert to full mode",
    attempt(async () => {
      show(convert, "Converting…");
      await thread.convert().finally(() => show(convert, "Convert to full mode"));
    }),
    { class: "primary" },
  );
  return h(
    "div",
    { class: "scroll" },
    h(
      "section",
      { class: "card warning alone" },
      h("h2", {}, "This thread was written in delta mode"),
      h("p", {}, withCode(thread.facts.conflict)),
      h(
        "p",
        {},
        "Nothing is lost. Converting keeps every checkpoint with its id and its state, and the thread then opens in both modes.",
      ),
      convert,
    ),
  );
}

export const degraded = (thread) =>
  h(
    "section",
    { class: "card warning" },
    h("h2", {}, "Degraded read: this thread’s graph cannot be built"),
    h(
      "p",
      {},
      "You see its checkpoints as they are stored. It cannot be run or edited until the graph is mended.",
    ),
    h("pre", {}, thread.facts.degraded),
  );

/** Return a handler that puts an error in place of what `element` was to show. */
export const showFailure = (element, title) => (error) => {
  if (error instanceof TypeError) reportError(error);
  if (error.name !== "AbortError") show(element, empty(title, withCode(error.message)));
};
