// The box in which a message is written, or the JSON input of a graph without messages.

import { get, path, post } from "./api.js";
import { attempt, report } from "./dialogs.js";
import { h, iconButton, onEnter, onFirstClick, show } from "./dom.js";
import { draft } from "./drafts.js";
import { parseTyped } from "./format.js";
import { listen } from "./thread.js";

const LAST_ASSISTANT = "deerflow assistant";

/** Each graph, and then the assistants made from them. A handler of `auth` may hide any. */
async function assistants(signal) {
  const [graphs, found] = await Promise.all([
    get("api/console/graphs", signal),
    post("assistants/search", { limit: 100 }, signal).catch(() => []),
  ]);
  const isOwn = (each) => each.metadata.created_by === "system";
  return [
    ...graphs.map(({ graph_id: id, ready }) => ({
      id,
      name: ready ? id : `${id} (not ready)`,
      hasSchema: ready && found.some((each) => isOwn(each) && each.graph_id === id),
    })),
    ...found
      .filter((each) => !isOwn(each))
      .map((each) => ({
        id: each.assistant_id,
        name: `${each.name} (${each.graph_id})`,
        hasSchema: true,
      })),
  ];
}

/** `deliver(send, text)` must call `send` with the thread. `text` is null for JSON input. */
export function composer(thread, signal, deliver) {
  const kept = draft(thread?.id ?? "");
  const name = h("label", { for: "composer", class: "unseen" });
  const box = h("textarea", { id: "composer", rows: 1, dir: "auto" }, kept.get());
  const picker = h("select", { onchange: () => (picking = pick().catch(report)) });
  const choice = h("label", { class: "picker", hidden: true }, "Assistant", picker);
  const hint = h("small");
  const send = iconButton(
    "send",
    "Send",
    onFirstClick(() => submit().catch(report)),
    "primary",
  );
  const stop = iconButton(
    "stop",
    "Stop",
    onFirstClick(attempt(() => thread.stop().then(() => box.focus()))),
    "primary",
  );
  let choices = [];
  let input = null; // the input schema of the assistant that is picked
  let picking = null;

  const takesJson = () =>
    thread?.assistant
      ? thread.facts.has_messages === false
      : Boolean(input?.properties && !input.properties.messages);

  function draw() {
    const keys = Object.keys(input?.properties ?? {});
    show(name, takesJson() ? "Input (JSON)" : "Message");
    box.placeholder = takesJson()
      ? `Input as JSON: {${keys.map((key) => `"${key}": …`).join(", ") || "…"}}`
      : "Message";
    show(
      hint,
      thread?.facts.interrupts.length
        ? "Sending this drops the open question."
        : "Enter sends. Shift+Enter starts a new line.",
    );
    box.classList.toggle("code", takesJson());
    box.spellcheck = !takesJson();
    box.disabled = send.disabled = Boolean(thread?.facts.degraded);
    stop.hidden = !(send.hidden = Boolean(thread?.facts.run_id));
    choice.hidden = Boolean(thread?.assistant) || choices.length < 2;
  }

  async function pick() {
    const { id, hasSchema } = choices.find((each) => each.id === picker.value) ?? {};
    const schemas = hasSchema && (await get(path`assistants/${id}/schemas`, signal));
    if (picker.value === id) input = schemas.input_schema;
    draw();
  }

  async function offer() {
    choices = await assistants(signal);
    const last = localStorage.getItem(LAST_ASSISTANT);
    show(
      picker,
      choices.map(({ id, name }) => h("option", { value: id, selected: id === last }, name)),
    );
    draw();
    await pick();
  }

  function setText(text) {
    kept.set((box.value = text));
  }

  async function submit() {
    await picking;
    const text = box.value;
    if (!text.trim()) return;
    if (thread?.facts.run_id) throw new Error("A turn is running. Wait for it to end, or stop it.");
    const assistant = thread?.assistant ?? (picker.value || undefined);
    const given = takesJson() && { input: parseTyped(text), assistant_id: assistant };
    if (!thread?.assistant) localStorage.setItem(LAST_ASSISTANT, picker.value);
    setText("");
    try {
      await deliver((to) => (given ? to.run(given) : to.say(text, assistant)), given ? null : text);
    } catch (error) {
      setText(text + box.value);
      throw error;
    }
  }

  box.addEventListener(
    "keydown",
    onEnter(() => send.click()),
  );
  box.addEventListener("input", () => kept.set(box.value));
  if (thread) listen(thread, "facts", draw, signal);
  if (!thread?.assistant) picking = offer().catch(report);
  // Not from someone who is moving through the list by keyboard, nor where it raises a keyboard.
  if (matchMedia("(pointer: fine)").matches && !document.querySelector("nav :focus-visible")) {
    requestAnimationFrame(
      () =>
        document.querySelector(":is(input, textarea, select, form):focus, dialog") || box.focus(),
    );
  }
  draw();
  return h(
    "div",
    { class: "composer column" },
    h("div", { class: "entry" }, name, box, send, stop),
    h("div", { class: "under" }, choice, hint),
  );
}
