// A thread that waits: for the answer to an interrupt, or at a breakpoint.

import { attempt } from "./dialogs.js";
import { button, field, h, onEnter } from "./dom.js";
import { isObject, parse } from "./format.js";
import { jsonView } from "./json-view.js";

function answerOf(text) {
  try {
    return parse(text);
  } catch {
    return text;
  }
}

export function question(thread, { id, value }) {
  const send = attempt(async () => {
    if (!answer.value.trim()) return answer.focus();
    await thread.run({ command: { resume: { [id]: answerOf(answer.value) } } });
  });
  const answer = h("textarea", { rows: 1, onkeydown: onEnter(send), disabled: !thread.isWritable });
  // A “yes” typed into the composer would be a new prompt, and no answer.
  requestAnimationFrame(
    () => document.querySelector("#composer:focus:placeholder-shown") && answer.focus(),
  );
  return h(
    "section",
    { class: "card warning", "aria-label": "Interrupt" },
    h("h3", {}, "Waiting for your answer"),
    isObject(value) ? jsonView(value, 4) : h("p", { class: "verbatim" }, String(value)),
    h(
      "div",
      { class: "answer" },
      field(
        "Answer",
        answer,
        "JSON, such as true, is sent as its value. Anything else is sent as text.",
      ),
      button("Resume", send, { class: "primary", disabled: !thread.isWritable }),
    ),
  );
}

export const breakpoint = (thread) =>
  h(
    "section",
    { class: "paused" },
    h("span", { class: "faint" }, `Paused before ${thread.facts.next.join(", ")}`),
    button(
      "Continue",
      attempt(() => thread.run()),
      { symbol: "play" },
    ),
  );
