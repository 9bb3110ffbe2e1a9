// A form for a JSON Schema. What has no control of its own is typed as JSON.
// @ts-check

import { attempt } from "./dialogs.js";
import { button, h, onEnter, show } from "./dom.js";
import { parse, pretty } from "./format.js";
import {
  choicesOf,
  isSame,
  problemOf,
  requiredOf,
  resolved,
  typeOf,
  variantsOf,
} from "./json-schema.js";

/** @import { Path, Problem, Schema } from "./json-schema.js" */
/**
 * `read` gives undefined for what is left empty, and throws if what is typed is no value.
 * @typedef {{element: HTMLElement, read: () => any}} Control
 * @typedef {{root: Schema, path: Path, label: string, isRequired: boolean}} Place
 */

/** A schema may refer to itself. */
const MAX_DEPTH = 4;
let fieldCount = 0;

class Invalid extends Error {
  /** @param {Problem} problem */
  constructor({ path, text }) {
    super(text);
    this.path = path;
  }
}

/**
 * `read` returns a value that fits `schema`, or throws and puts the focus on what is wrong.
 * @param {string} label
 * @param {Schema} schema
 * @param {{value?: any, root?: Schema, isRequired?: boolean}} [options]
 * @returns {Control}
 */
export function schemaForm(label, schema, { value, root = schema, isRequired = true } = {}) {
  const place = { root, path: [], label, isRequired };
  const body = h("div");
  let isJson = false;
  let current = control(schema, value, place);

  /** @param {boolean} isChecked */
  function read(isChecked) {
    try {
      const typed = current.read();
      if (!isChecked || (typed === undefined && !isRequired)) return typed;
      const problem =
        typed === undefined ? { path: [], text: "is required" } : problemOf(typed, schema, root);
      if (problem) throw new Invalid(problem);
      return typed;
    } catch (error) {
      if (!(error instanceof Invalid)) throw error;
      focusOn(body, error.path);
      throw new Error(`${error.path.join(".") || label}: ${error.message}`);
    }
  }

  const toggle = button(
    "Edit as JSON",
    attempt(() => {
      const typed = read(false);
      isJson = !isJson;
      current = isJson ? textBox({}, typed, place, "json") : control(schema, typed, place);
      show(toggle, isJson ? "Edit as a form" : "Edit as JSON");
      focusOn(show(body, current.element), []);
    }),
    { class: "plain", hidden: !current.element.matches("fieldset, .variants") },
  );
  show(body, current.element);
  return { element: h("div", { class: "schema-form" }, body, toggle), read: () => read(true) };
}

/** @type {(form: HTMLElement, path: Path) => void} */
function focusOn(form, path) {
  const controls = [...form.querySelectorAll("textarea"), ...form.querySelectorAll("select")];
  const wanted = `${path.join("/")}/`;
  (
    controls.find(({ name }) => wanted.startsWith(`${name}/`)) ??
    controls.find(({ name }) => !name || !path.length || name.startsWith(wanted))
  )?.focus();
}

/** @type {(given: Schema, initial: any, place: Place) => Control} */
function control(given, initial, place) {
  const { schema, isNullable } = withoutNull(resolved(given, place.root), place.root);
  const value = initial === undefined ? (schema.default ?? undefined) : initial;
  if (isNullable) {
    const { element, read } = control(schema, value ?? undefined, { ...place, isRequired: false });
    const blank = place.isRequired || value !== undefined ? null : undefined;
    return { element, read: () => read() ?? blank };
  }
  const type = schema.type ?? (value === undefined ? null : typeOf(value));
  const choices = choicesOf(schema) ?? (type === "boolean" ? [true, false] : null);
  if (choices) return picker(schema, choices, value, place);
  const variants = variantsOf(schema, place.root);
  const isOpen = (place.isRequired || value !== undefined) && place.path.length < MAX_DEPTH;
  if (isOpen && variants.length && variants.every((each) => each.properties))
    return variantPicker(schema, variants, value, place);
  const fits = value === undefined || typeOf(value) === (type === "integer" ? "number" : type);
  if (!fits || variants.length) return textBox(schema, value, place, "json");
  if (isOpen && type === "object" && (schema.properties || (value && !place.path.length)))
    return fieldset(schema, value ?? {}, place);
  if (type === "string") return textBox(schema, value, place, "text");
  return textBox(schema, value, place, ["integer", "number"].includes(type) ? "number" : "json");
}

/** @type {(schema: Schema, root: Schema) => {schema: Schema, isNullable: boolean}} */
function withoutNull(schema, root) {
  const { anyOf, oneOf, type, ...rest } = schema;
  const variants = Array.isArray(type)
    ? type.map((each) => ({ type: each }))
    : variantsOf(schema, root);
  const others = variants.filter((each) => each.type !== "null");
  if (variants.length !== 2 || others.length !== 1) return { schema, isNullable: false };
  return { schema: { ...others[0], ...rest }, isNullable: true };
}

/** @type {(schema: Schema, input: HTMLElement, place: Place, hint?: string) => HTMLElement} */
function labelled(schema, input, { label, path, isRequired }, hint) {
  const id = (input.id = `field-${++fieldCount}`);
  const text = [schema.description, schema.format, hint].filter(Boolean).join(" · ");
  input.setAttribute("name", path.join("/"));
  input.ariaRequired = String(isRequired);
  if (text) input.setAttribute("aria-describedby", `${id}-hint`);
  return h(
    "div",
    { class: "field" },
    h("div", {}, h("label", { for: id }, label), !isRequired && h("small", {}, " optional")),
    input,
    text && h("small", { id: `${id}-hint` }, text),
  );
}

/** @type {(schema: Schema, value: any, place: Place, kind: "text" | "number" | "json") => Control} */
function textBox(schema, value, place, kind) {
  const box = h("textarea", {
    rows: 1,
    dir: "auto",
    class: kind === "json" && "code",
    spellcheck: String(kind === "text"),
    onkeydown: onEnter(() => box.form.requestSubmit()),
  });
  box.value = value === undefined ? "" : kind === "text" ? value : pretty(value);
  const shown = box.value;
  const read = () => {
    if (box.value === shown) return value; // a box changes the ends of lines
    if (kind === "text") return box.value || (value === undefined ? undefined : "");
    try {
      return box.value.trim() ? parse(box.value) : undefined;
    } catch (error) {
      const text = kind === "number" ? "must be a number" : `is not JSON (${error})`;
      throw new Invalid({ path: place.path, text });
    }
  };
  return { element: labelled(schema, box, place, kind === "json" ? "JSON" : ""), read };
}

/** @type {(schema: Schema, choices: any[], value: any, place: Place) => Control} */
function picker(schema, choices, value, place) {
  if (choices.length === 1 && place.isRequired && place.path.length)
    return { element: h("div", { hidden: true }), read: () => choices[0] };
  const select = selectOf(
    choices.map(nameOf),
    choices.findIndex((each) => isSame(each, value)),
  );
  return {
    element: labelled(schema, select, place),
    read: () => choices[select.selectedIndex - 1],
  };
}

/** @type {(names: string[], at: number) => HTMLSelectElement} */
const selectOf = (names, at) =>
  h(
    "select",
    {},
    ["", ...names].map((name, index) => h("option", { selected: index === at + 1 }, name)),
  );

/** @type {(value: any) => string} */
function nameOf(value) {
  if (typeof value === "boolean") return value ? "Yes" : "No";
  return typeof value === "string" ? value : JSON.stringify(value);
}

/** @type {(schema: Schema, variants: Schema[], value: any, place: Place) => Control} */
function variantPicker(schema, variants, value, place) {
  const names = variants.map((each, index) => {
    const tag = Object.values(each.properties).find((part) => part?.const !== undefined);
    return nameOf(tag?.const ?? each.title ?? index + 1);
  });
  const at = variants.findIndex((each) => !problemOf(value ?? null, each, place.root));
  const forms = variants.map((each, index) =>
    fieldset(each, index === at ? value : {}, { ...place, label: names[index] }),
  );
  const select = selectOf(names, at);
  const chosen = () => forms[select.selectedIndex - 1];
  const body = h("div", {}, chosen()?.element);
  select.addEventListener("change", () => show(body, chosen()?.element));
  return {
    element: h("div", { class: "variants" }, labelled(schema, select, place), body),
    read: () => chosen()?.read(),
  };
}

/** @type {(schema: Schema, value: Record<string, any>, place: Place) => Control} */
function fieldset(schema, value, place) {
  const [known, given] = [schema.properties ?? {}, value].map(
    (each) => new Map(Object.entries(each)),
  );
  const keys = [...new Set([...known.keys(), ...given.keys()])];
  const parts = keys.map((key) => {
    const own = known.get(key) ?? {};
    const isRequired = !schema.properties || requiredOf(schema).includes(key);
    const path = [...place.path, key];
    return control(own, given.get(key), { ...place, path, label: own.title ?? key, isRequired });
  });
  return {
    element: h(
      "fieldset",
      {},
      place.path.length > 0 && h("legend", {}, place.label),
      parts.map((part) => part.element),
    ),
    read: () =>
      Object.fromEntries(
        parts
          .map((part, index) => [keys[index], part.read()])
          .filter(([, each]) => each !== undefined),
      ),
  };
}
