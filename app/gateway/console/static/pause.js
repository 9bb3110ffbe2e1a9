// A thread that waits: for the answer to an interrupt, or at a breakpoint.
// @ts-check

import { approvalOf } from "./approvals.js";
import { attempt } from "./dialogs.js";
import { button, field, h, onEnter, onFirstClick, show } from "./dom.js";
import { isObject, parse } from "./format.js";
import { jsonView } from "./json-view.js";
import { schemaForm } from "./schema-form.js";

/** @import { Action, Approval, Call, Decision, Interrupt, Kind } from "./approvals.js" */
/** @import { Control } from "./schema-form.js" */
/** @import { Thread } from "./thread.js" */

/**
 * Each decision's button, the form that it opens, and the button that sends that.
 * @type {Record<Kind, {label: string, form?: (call: Call) => Control, action?: string}>}
 */
const DECISIONS = {
  approve: { label: "Approve" },
  edit: {
    label: "Edit",
    form: ({ schema, args, root = schema }) =>
      schemaForm("Arguments", { type: "object", ...schema }, { value: args, root }),
    action: "Run with these arguments",
  },
  reject: {
    label: "Reject",
    form: () => schemaForm("Reason", { type: "string" }, { isRequired: false }),
    action: "Reject the call",
  },
  respond: {
    label: "Respond",
    form: () => schemaForm("Response", { type: "string" }),
    action: "Send the response",
  },
  ignore: { label: "Ignore" },
};

/** @type {(thread: Thread, interrupt: Interrupt) => HTMLElement} */
export function question(thread, interrupt) {
  const problem = h("p", { class: "problem", role: "alert" });
  const send = attempt(async (/** @type {() => any} */ read) => {
    footer.before(show(problem));
    let answer;
    try {
      answer = read();
    } catch (error) {
      // The field that is wrong has the focus, and in a long form the footer is out of sight.
      document.activeElement?.closest(".question .field")?.append(problem);
      return show(problem, error.message);
    }
    await thread.answer(interrupt.id, answer);
  });
  const approval = approvalOf(interrupt, thread.facts.finished);
  const { body, actions, read } = approval ? decisionsFor(approval, send) : answerTo(interrupt);
  const footer = h("footer", {}, actions);
  const onsubmit = (/** @type {Event} */ event) => {
    event.preventDefault();
    send(read);
  };
  return h(
    "form",
    { class: "card warning question", "aria-label": "Interrupt", tabindex: -1, onsubmit },
    h("h3", {}, approval ? "Waiting for your approval" : "Waiting for your answer"),
    h("fieldset", { disabled: !thread.isWritable }, body, problem, footer),
  );
}

/** @param {string} label */
function submitButton(label) {
  const element = button(
    label,
    onFirstClick(() => element.form?.requestSubmit()),
    { class: "primary" },
  );
  return element;
}

/** @param {Interrupt} interrupt */
function answerTo({ value, response_schema: schema }) {
  const { element, read } = schema ? schemaForm("Answer", schema) : freeAnswer();
  const asked = isObject(value) ? jsonView(value, 4) : h("p", { class: "verbatim" }, String(value));
  return { body: [asked, element], actions: submitButton("Resume"), read };
}

/** @returns {Control} */
function freeAnswer() {
  const box = h("textarea", {
    rows: 1,
    dir: "auto",
    onkeydown: onEnter(() => box.form.requestSubmit()),
  });
  const hint = "JSON, such as true, is sent as its value. Anything else is sent as text.";
  const read = () => {
    if (!box.value.trim()) throw new Error("Answer: is required");
    try {
      return parse(box.value);
    } catch {
      return box.value;
    }
  };
  return { element: field("Answer", box, hint), read };
}

/**
 * One call is decided by one click, unless that opens a form. Several are sent together.
 * @param {Approval} approval
 * @param {(read: () => any) => void} send
 */
function decisionsFor({ calls: all, answer: answerForAll }, send) {
  const calls = all.filter((call) => !call.ran);
  /** @param {Decision[]} decisions */
  const answer = (decisions) =>
    answerForAll(all.map((call) => decisions[calls.indexOf(call)] ?? { kind: "approve" }));
  const isAlone = calls.length === 1;
  const submit = submitButton(`Send ${calls.length} decisions`);
  submit.hidden = isAlone;
  /** @param {Kind} kind */
  const sendForAll = (kind) => send(() => answer(calls.map(() => ({ kind }))));
  const approveAll = button(
    "Approve all",
    onFirstClick(() => sendForAll("approve")),
  );
  approveAll.hidden = isAlone || !calls.every((call) => call.allowed.includes("approve"));
  /** @param {Kind} kind */
  const onChoice = (kind) => {
    if (kind !== "approve") approveAll.hidden = true; // it would overrule this choice
    if (!isAlone) return;
    const { action } = DECISIONS[kind];
    show(submit, action).hidden = !action;
    if (!action) sendForAll(kind);
  };
  const cards = calls.map((call) => callCard(call, isAlone, onChoice));
  return {
    body: all.map((call) =>
      call.ran ? finishedCard(call.ran) : cards[calls.indexOf(call)].element,
    ),
    actions: [submit, approveAll],
    read: () => answer(cards.map((card) => card.read())),
  };
}

/** @param {Action} action */
const finishedCard = ({ name, args }) =>
  h(
    "div",
    { class: "box approval", role: "group", "aria-label": name },
    h("strong", { class: "code" }, name),
    jsonView(args, 4),
    h("p", { class: "faint" }, "This call has finished, and will not run again."),
  );

/**
 * @param {Call} call
 * @param {boolean} isAlone
 * @param {(kind: Kind) => void} onChoice
 * @returns {{element: HTMLElement, read: () => Decision}}
 */
function callCard(call, isAlone, onChoice) {
  const forms = new Map(call.allowed.map((kind) => [kind, DECISIONS[kind].form?.(call)]));
  const args = jsonView(call.args, 4);
  const details = h("div");
  /** @type {Kind | undefined} */
  let chosen;

  /** @param {Kind} kind */
  function choose(kind) {
    const form = forms.get((chosen = kind));
    buttons.forEach((each, index) => {
      each.ariaPressed = String(call.allowed[index] === kind && (Boolean(form) || !isAlone));
    });
    args.hidden = kind === "edit";
    show(details, form?.element).querySelector("textarea, select")?.focus();
    onChoice(kind);
  }

  const buttons = call.allowed.map((kind) =>
    button(
      DECISIONS[kind].label,
      onFirstClick(() => choose(kind)),
    ),
  );
  return {
    element: h(
      "div",
      { class: "box approval", role: "group", "aria-label": call.name },
      h("strong", { class: "code" }, call.name),
      call.description && h("p", { class: "verbatim", dir: "auto" }, call.description),
      args,
      h("div", { class: "choices" }, buttons),
      details,
    ),
    read() {
      if (chosen) return { kind: chosen, given: forms.get(chosen)?.read() };
      buttons[0].focus();
      throw new Error(`Choose what to do with ${call.name}.`);
    },
  };
}

/**
 * Why the thread rests where it has more to run, and a way to go on.
 * @param {Thread} thread
 */
export function breakpoint(thread) {
  const { interrupts, next, answer_at: runsAgain } = thread.facts;
  const text = interrupts.length
    ? [
        "You can answer again, or continue with what was answered. What has run is not undone.",
        runsAgain && " If you answer again, the step's finished tasks run again too.",
      ]
    : `${thread.facts.error ? "Failed in" : "Paused before"} ${[...new Set(next)].join(", ")}`;
  return h(
    "section",
    { class: "paused" },
    h("span", { class: "faint" }, text),
    button("Continue", onFirstClick(attempt(() => thread.proceed())), { symbol: "play" }),
  );
}
