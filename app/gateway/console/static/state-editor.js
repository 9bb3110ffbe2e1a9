// Editing the state at a checkpoint. The edit is a new checkpoint, and the old one stays.

import { get, path } from "./api.js";
import { ask } from "./dialogs.js";
import { field, h } from "./dom.js";
import { isObject, parseTyped, pretty } from "./format.js";
import { go, link } from "./router.js";

/** A longer value would make the text box slow. It is left out, and so stays as it is. */
const MAX_VALUE_LENGTH = 100_000;

const isMapping = (value) => isObject(value) && !Array.isArray(value);
const only = (values, test) =>
  Object.fromEntries(Object.entries(values).filter(([key, value]) => test(key, value)));

/** Send only the keys that were changed, since a reducer may add what it is given. */
function changed(shown, typed) {
  if (!isMapping(shown) || !isMapping(typed)) return typed;
  const values = only(typed, (key, value) => pretty(value) !== pretty(shown[key]));
  if (!Object.keys(values).length)
    throw new Error("No value has been changed. A key that is left out stays as it is.");
  return values;
}

export async function editState(thread, state) {
  const drawing = await get(path`assistants/${thread.assistant}/graph`).catch(() => ({
    nodes: [],
  }));
  const shown = isMapping(state.values)
    ? only(state.values, (_, value) => pretty(value).length < MAX_VALUE_LENGTH)
    : state.values;
  const text = h("textarea", { class: "code", rows: 14, spellcheck: "false" }, pretty(shown));
  const how = h(
    "select",
    { onchange: () => (node.disabled = how.value === "replace") },
    h("option", { value: "merge" }, "Merge through the reducers"),
    h("option", { value: "replace" }, "Replace, and leave nothing to run"),
  );
  const node = h(
    "select",
    {},
    h("option", { value: "" }, "The node that ran last"),
    drawing.nodes
      .filter(({ id }) => id !== "__end__")
      .map(({ id }) => h("option", { value: id }, id)),
  );
  await ask({
    title: `Edit the state at step ${state.metadata?.step}`,
    kind: "wide",
    body: [
      field("Values", text, "Only the keys that you change are written, to a new checkpoint."),
      h("div", { class: "pair" }, field("How", how), field("As node", node)),
    ],
    action: "Save",
    async submit() {
      const update = {
        checkpoint_id: state.checkpoint_id,
        values: changed(shown, parseTyped(text.value)),
      };
      const saved = await (how.value === "merge"
        ? thread.merge({ ...update, as_node: node.value || null })
        : thread.replace(update));
      go(link(thread.id, "history", saved.checkpoint_id));
    },
  });
}
