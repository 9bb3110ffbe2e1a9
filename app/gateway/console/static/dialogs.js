// Questions that wait for an answer, and words about what went wrong.

import { button, h, iconButton, show } from "./dom.js";

const TOAST_MILLISECONDS = 10_000;

export const toasts = h("div", { class: "toasts", role: "alert" });

export function toast(text) {
  const element = h(
    "div",
    { class: "toast" },
    h("p", {}, text),
    iconButton("close", "Dismiss", () => element.remove()),
  );
  show(toasts, element);
  setTimeout(() => element.remove(), TOAST_MILLISECONDS);
}

/** Tell of an error, unless it only says that the view which asked has been left. */
export function report(error) {
  if (error instanceof TypeError || error instanceof ReferenceError) reportError(error); // a bug
  if (error.name !== "AbortError") toast(error.message);
}

/** Make a handler of `action`. It ignores a second click while the first is at work. */
export function attempt(action) {
  let isAtWork = false;
  return async (...given) => {
    if (isAtWork) return;
    isAtWork = true;
    try {
      await action(...given);
    } catch (error) {
      report(error);
    } finally {
      isAtWork = false;
    }
  };
}

/** Show a form until `submit` succeeds or it is cancelled. An error is shown beside what was typed. */
export function ask({ title, body, action, submit, kind = "", required = false }) {
  const problem = h("p", { class: "problem", role: "alert" });
  const confirm = h("button", { class: kind === "danger" ? "danger" : "primary" }, action);
  const cancel = !required && button("Cancel", () => dialog.close());
  const onsubmit = async (event) => {
    event.preventDefault();
    confirm.disabled = true;
    try {
      await submit();
      dialog.close();
    } catch (error) {
      show(problem, error.message);
    }
    confirm.disabled = false;
  };
  const form = h(
    "form",
    { onsubmit },
    h("h2", {}, title),
    body,
    problem,
    h("footer", {}, cancel, confirm),
  );
  const dialog = h(
    "dialog",
    { class: kind, "aria-label": title, closedby: required && "none" },
    form,
  );
  document.body.append(dialog);
  dialog.showModal();
  return new Promise((resolve) => dialog.addEventListener("close", resolve)).then(() =>
    dialog.remove(),
  );
}
