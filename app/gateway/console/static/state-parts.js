// A state in parts that are short enough for a text box, however long its conversation is.

import { parse, pretty } from "./format.js";
import { isMapping, patchBetween, pointerTo } from "./json-patch.js";
import { taskName } from "./tasks.js";

const PART_LENGTH = 20_000;
/** The key under which the server gives the input of each `Send`. */
export const INPUTS = "__pregel_tasks";

export const inputName = (sends, index) => `Input of ${taskName({ name: sends[index], index })}`;

/** Each part has a `label`, a `value`, and the `path` of that, or of the list that it is from. */
export function partsOf({ document: { [INPUTS]: inputs = [], ...values }, sends }) {
  const isLong = ([, value]) => (pretty(value).length > PART_LENGTH ? "long" : "short");
  const { long = [], short = [] } = Object.groupBy(Object.entries(values), isLong);
  return [
    {
      label: long.length ? "The short keys" : "The state",
      path: "",
      value: Object.fromEntries(short),
    },
    ...long.flatMap(([key, value]) => split(key, value)),
    ...inputs.map((value, index) => ({
      label: inputName(sends, index),
      path: pointerTo(`/${INPUTS}`, index),
      value,
    })),
  ];
}

function split(key, value) {
  const path = pointerTo("", key);
  if (Array.isArray(value))
    return ranges(value).map(([start, end]) => ({
      label: `${key}, items ${start} to ${end - 1}`,
      path,
      offset: start,
      value: value.slice(start, end),
    }));
  if (!isMapping(value)) return { label: key, path, value };
  const members = Object.entries(value);
  return ranges(members).map(([start, end]) => ({
    label: `${key}, keys ${members[start][0]} to ${members[end - 1][0]}`,
    path,
    value: Object.fromEntries(members.slice(start, end)),
  }));
}

/** Count from the end, so that the newest items are together. */
function ranges(items) {
  const found = [];
  for (let end = items.length; end > 0; ) {
    let start = end - 1;
    let length = pretty(items[start]).length;
    while (start > 0 && (length += pretty(items[start - 1]).length) <= PART_LENGTH) start--;
    found.unshift([start, end]);
    end = start;
  }
  return found;
}

/** `texts` has what was typed, by label. The last part comes first, so that no index shifts. */
export const patchOf = (parts, texts) =>
  parts
    .filter(({ label }) => texts.has(label))
    .reverse()
    .flatMap((part) => patchBetween(part.value, typedFor(part, texts), part.path, part.offset));

function typedFor({ label, path, value }, texts) {
  let typed;
  try {
    typed = parse(texts.get(label).trim());
  } catch (error) {
    throw new Error(`${label}: this is not JSON: ${error.message}`);
  }
  // Another shape would take the place of all parts of the same value.
  if (path.startsWith(`/${INPUTS}`)) return typed;
  if (Array.isArray(value) && !Array.isArray(typed)) throw new Error(`${label} must stay a list.`);
  if (isMapping(value) && !isMapping(typed)) throw new Error(`${label} must stay an object.`);
  return typed;
}
