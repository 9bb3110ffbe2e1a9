// Any JSON value as a tree. A branch is built when it is opened, so a large state costs little.

import { button, h } from "./dom.js";
import { isObject, number, textOf } from "./format.js";

const ITEMS_AT_ONCE = 50;
const PREVIEW_LENGTH = 120;
const LONG_TEXT = 2000;

/** `depth` levels start open. */
export const jsonView = (value, depth = 1) =>
  h(
    "div",
    { class: "json" },
    isObject(value) && depth > 0 && Object.keys(value).length
      ? entries(value, depth - 1)
      : entry(null, value, 0),
  );

function entry(key, value, depth) {
  const name = key !== null && h("span", { class: "key" }, key);
  if (!isObject(value) || !Object.keys(value).length)
    return h("div", { class: "leaf" }, name, scalar(value));
  const details = h(
    "details",
    {},
    h("summary", {}, name, h("span", { class: "preview" }, preview(value))),
  );
  const build = () =>
    details.children.length > 1 ||
    details.append(h("div", { class: "branch" }, entries(value, depth - 1)));
  details.addEventListener("toggle", build);
  if ((details.open = depth > 0)) build();
  return details;
}

function entries(value, depth, start = 0) {
  const keys = Object.keys(value);
  const end = start + ITEMS_AT_ONCE;
  const shown = keys.slice(start, end).map((key) => entry(key, value[key], depth));
  const more = (event) => event.currentTarget.replaceWith(...entries(value, depth, end));
  return end < keys.length
    ? [...shown, button(`${number(keys.length - end)} more`, more, { class: "plain" })]
    : shown;
}

function scalar(value) {
  if (typeof value !== "string") return h("span", { class: "literal" }, JSON.stringify(value));
  const text = h("span", { class: "string" }, value.slice(0, LONG_TEXT));
  const all = button(`all ${number(value.length)} characters`, () => text.replaceChildren(value), {
    class: "plain",
  });
  if (value.length > LONG_TEXT) text.append(all);
  return text;
}

function preview(value) {
  if (Array.isArray(value)) return value.length === 1 ? "1 item" : `${number(value.length)} items`;
  if (typeof value.type === "string" && "content" in value) {
    const calls = Array.isArray(value.tool_calls)
      ? value.tool_calls.map((call) => `${call?.name}(…)`)
      : [];
    return `${value.type}: ${[textOf(value.content), ...calls].join(" ").slice(0, PREVIEW_LENGTH)}`;
  }
  return `{ ${Object.keys(value).join(", ").slice(0, PREVIEW_LENGTH)} }`;
}
