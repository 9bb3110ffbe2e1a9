// Editing the last prompt. What is typed is kept until it has been sent.
// @ts-check

import { ask } from "./dialogs.js";
import { button, field, h, onEnter } from "./dom.js";
import { draft } from "./drafts.js";

/**
 * @param {string} threadId
 * @param {{id: string, text: string}} prompt
 * @param {(text: string) => Promise<void>} resend
 */
export function editPrompt(threadId, prompt, resend) {
  const kept = draft(`${threadId} ${prompt.id}`);
  const box = h("textarea", {
    rows: 5,
    dir: "auto",
    onkeydown: onEnter(() => box.form.requestSubmit()),
    oninput: () => keep(box.value),
  });
  const restore = button("Restore the original", () => fill(prompt.text), { class: "plain" });

  /** @param {string} text */
  function keep(text) {
    restore.hidden = text === prompt.text;
    kept.set(restore.hidden ? "" : text);
  }

  /** @param {string} text */
  function fill(text) {
    box.value = text;
    box.focus();
    keep(text);
  }

  const hint =
    "Its images and files stay. The earlier answer stays in the history, on a branch of its own.";
  ask({
    title: "Edit and resend",
    body: [field("Prompt", box, hint), h("div", {}, restore)],
    action: "Resend",
    submit: () => resend(box.value).then(() => kept.set("")),
  });
  fill(kept.get() || prompt.text);
}
