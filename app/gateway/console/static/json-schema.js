// JSON Schema, as far as a form needs it. What is not checked here is left to the graph.
// @ts-check

import { isObject } from "./format.js";

/** @typedef {Record<string, any>} Schema */
/** @typedef {(string | number)[]} Path */
/** @typedef {{path: Path, text: string}} Problem */

const MAX_REFERENCES = 20;

/** @type {Record<string, string>} */
const TYPE_NAMES = {
  string: "text",
  integer: "a whole number",
  number: "a number",
  boolean: "true or false",
  array: "a list",
  object: "an object",
  null: "null",
};

/** @type {[string, string, (value: any, limit: any) => boolean, string][]} */
const LIMITS = [
  ["number", "minimum", (value, limit) => value >= limit, "be at least $"],
  ["number", "maximum", (value, limit) => value <= limit, "be at most $"],
  ["number", "exclusiveMinimum", (value, limit) => value > limit, "be more than $"],
  ["number", "exclusiveMaximum", (value, limit) => value < limit, "be less than $"],
  ["number", "multipleOf", isMultiple, "be a multiple of $"],
  [
    "string",
    "minLength",
    (value, limit) => [...value].length >= limit,
    "have $ or more characters",
  ],
  [
    "string",
    "maxLength",
    (value, limit) => [...value].length <= limit,
    "have $ or fewer characters",
  ],
  ["string", "pattern", matches, "match $"],
  ["array", "minItems", (value, limit) => value.length >= limit, "have $ or more items"],
  ["array", "maxItems", (value, limit) => value.length <= limit, "have $ or fewer items"],
];

/** @type {(value: number, factor: number) => boolean} */
function isMultiple(value, factor) {
  return Math.abs(value / factor - Math.round(value / factor)) < 1e-9;
}

/** @type {(text: string, pattern: string) => boolean} */
function matches(text, pattern) {
  try {
    // In Python, classes such as `\w` have the characters of every script.
    return (
      (/\\[wdb]/i.test(pattern) && /\P{ASCII}/u.test(text)) || new RegExp(pattern, "u").test(text)
    );
  } catch {
    return true; // it is in a dialect that only the graph knows
  }
}

/** @type {(value: any) => string} */
export function typeOf(value) {
  if (value === null) return "null";
  if (typeof value !== "object") return typeof value;
  return Array.isArray(value) ? "array" : isObject(value) ? "object" : "number";
}

/**
 * Follow `$ref` within `root`.
 * @type {(schema: any, root: Schema) => Schema}
 */
export function resolved(schema, root) {
  let found = isObject(schema) ? schema : {};
  for (let count = 0; typeof found.$ref === "string" && count < MAX_REFERENCES; count++) {
    const { $ref, ...beside } = found;
    let target = root;
    for (const key of $ref.split("/").slice(1)) target = target?.[key];
    found = { ...target, ...beside };
  }
  return found;
}

/** @type {(schema: Schema, root: Schema) => Schema[]} */
export const variantsOf = (schema, root) =>
  [schema.oneOf ?? schema.anyOf ?? []].flat().map((each) => resolved(each, root));

/** @type {(schema: Schema) => any[] | undefined} */
export function choicesOf(schema) {
  if ("const" in schema) return [schema.const];
  return Array.isArray(schema.enum) ? schema.enum : undefined;
}

/** @type {(a: any, b: any) => boolean} */
export const isSame = (a, b) => JSON.stringify(a) === JSON.stringify(b);

/**
 * Return the first thing that is wrong with `value`.
 * @type {(value: any, given: any, root: Schema, path?: Path) => Problem | undefined}
 */
export function problemOf(value, given, root, path = []) {
  const schema = resolved(given, root);
  const text = given === false ? "is not allowed" : complaint(value, schema);
  if (text) return { path, text };
  const failures = variantsOf(schema, root).map((each) => problemOf(value, each, root, path));
  if (failures.length && failures.every(Boolean)) return closest(failures);
  return [
    ...[schema.allOf ?? []].flat().map((each) => problemOf(value, each, root, path)),
    ...partsOf(value, schema).map(([key, part]) =>
      Object.hasOwn(value, key)
        ? problemOf(value[key], part, root, [...path, key])
        : { path: [...path, key], text: "is required" },
    ),
  ].find(Boolean);
}

/**
 * Of the variants' problems, that of the one which the value was most likely meant for.
 * @type {(problems: any[]) => Problem}
 */
function closest(problems) {
  /** @param {Problem} problem */
  const score = ({ path, text }) => path.length - Number(text.startsWith("must be one of"));
  return problems.reduce((best, each) => (score(each) > score(best) ? each : best));
}

/**
 * The keys that `value` has or must have, each with its schema.
 * @type {(value: any, schema: Schema) => [string | number, any][]}
 */
function partsOf(value, schema) {
  if (Array.isArray(value))
    return value.map((_, index) => [index, schema.prefixItems?.[index] ?? schema.items]);
  if (!isObject(value)) return [];
  const known = new Map(Object.entries(schema.properties ?? {}));
  const wanted = [...Object.keys(value), ...requiredOf(schema)];
  const others = schema.patternProperties ? true : schema.additionalProperties;
  return [...new Set([...known.keys(), ...wanted])]
    .filter((key) => wanted.includes(key))
    .map((key) => [key, known.get(key) ?? others]);
}

/** @type {(schema: Schema) => string[]} */
export const requiredOf = (schema) => (Array.isArray(schema.required) ? schema.required : []);

/** @type {(value: any, schema: Schema) => string | undefined} */
function complaint(value, schema) {
  const [type, choices] = [typeOf(value), choicesOf(schema)];
  if (choices && !choices.some((each) => isSame(each, value)))
    return `must be one of ${choices.map((each) => JSON.stringify(each)).join(", ")}`;
  const plain = type === "number" ? Number(JSON.stringify(value)) : value;
  const types = [schema.type ?? type].flat();
  if (!types.includes(type) && !(types.includes("integer") && Number.isInteger(plain)))
    return `must be ${types.map((each) => TYPE_NAMES[each] ?? each).join(" or ")}`;
  const [, keyword, , wording] =
    LIMITS.find(
      ([kind, key, holds]) => kind === type && key in schema && !holds(plain, schema[key]),
    ) ?? [];
  return keyword && `must ${wording?.replace("$", () => schema[keyword])}`;
}
