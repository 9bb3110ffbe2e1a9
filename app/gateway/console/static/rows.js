// How each kind of row in a conversation looks.
// @ts-check

import { h } from "./dom.js";
import { isObject, shortId } from "./format.js";
import { jsonView } from "./json-view.js";
import { link } from "./router.js";

/** @import { Block, Row, ToolCall } from "./transcript.js" */

const GIST_LENGTH = 120;
/** @type {Record<string, string>} */
const REVIEWED = { reject: "rejected", respond: "answered" };

/** @param {string} [text] */
const verbatim = (text) => h("p", { class: "verbatim", dir: "auto" }, text);

/**
 * Only what a message holds itself is loaded. Anything else is a link, which the user may follow.
 * @param {Block} block
 */
function medium({ type, url = "" }) {
  const name = type[0].toUpperCase() + type.slice(1);
  if (type === "image" && /^data:image\//i.test(url)) return h("img", { src: url, alt: name });
  if (!/^https?:\/\//i.test(url) || !URL.canParse(url))
    return h("span", { class: "faint small" }, `${name}, not shown`);
  const outward = { href: url, target: "_blank", rel: "noopener noreferrer", class: "small" };
  return h("a", outward, `${name} at ${new URL(url).host}`);
}

/** @param {Row} row */
function media(row) {
  const blocks = (row.blocks ?? []).filter((block) => block.type !== "reasoning");
  return blocks.length > 0 && h("div", { class: "media" }, blocks.map(medium));
}

/** @type {(row: Row, opened: Set<string>) => HTMLElement | false} */
function reasoning(row, opened) {
  const texts = (row.blocks ?? []).filter((block) => block.type === "reasoning");
  const build = () => texts.map((block) => verbatim(block.text));
  return texts.length > 0 && disclosure("reasoning", "Reasoning", build, opened, row.id);
}

/**
 * The inside is built when it is opened. `opened` has the keys of those that are open.
 * @param {string} kind
 * @param {unknown} summary
 * @param {() => unknown} inside
 * @param {Set<string>} opened
 * @param {string} key
 */
function disclosure(kind, summary, inside, opened, key) {
  const details = h("details", { class: kind }, h("summary", {}, summary));
  const build = () => details.append(h("div", {}, inside()));
  details.addEventListener("toggle", () => {
    opened[details.open ? "add" : "delete"](key);
    if (details.children.length === 1) build();
  });
  if ((details.open = opened.has(key))) build();
  return details;
}

/** @param {Row} row */
export const prompt = (row) =>
  h("article", { class: "prompt", "aria-label": "User" }, media(row), verbatim(row.text));

/** @type {(row: Row, prose: Node, calls: Node[], opened: Set<string>) => HTMLElement} */
export const reply = (row, prose, calls, opened) =>
  h(
    "article",
    { class: "reply", "aria-label": "Assistant" },
    reasoning(row, opened),
    prose,
    media(row),
    calls,
    row.cut_off && h("p", { class: "faint small" }, "Stopped before the end"),
  );

/** @param {Row} row */
export const note = (row) =>
  h(
    "article",
    { class: "card aside" },
    row.kind === "mail"
      ? h(
          "h3",
          {},
          "Mail from ",
          h(
            "a",
            { href: link(row.sender) },
            row.mail?.label || `thread ${shortId(String(row.sender))}`,
          ),
        )
      : h("h3", {}, "Note"),
    verbatim(row.text),
  );

/** @type {(row: Row, threadId: string) => HTMLElement} */
export const compaction = (row, threadId) =>
  h(
    "details",
    { class: "compaction" },
    h("summary", {}, "Compacted into a summary up to here"),
    h(
      "div",
      { class: "card aside" },
      verbatim(row.text),
      row.snapshot_checkpoint_id &&
        h(
          "a",
          { href: link(threadId, "history", row.snapshot_checkpoint_id) },
          "The checkpoint from before",
        ),
    ),
  );

/** @type {(failure: Record<string, any>, threadId: string) => HTMLElement} */
export const failure = ({ type, message, snapshot_checkpoint_id: snapshot }, threadId) =>
  h(
    "article",
    { class: "card failure" },
    h("h3", {}, "This turn failed", h("code", {}, type)),
    verbatim(message),
    snapshot && h("a", { href: link(threadId, "history", snapshot) }, "The checkpoint from before"),
  );

/** @param {Row} result */
function outcomeOf({ cut_off: isCutOff, review, exit }) {
  if (isCutOff) return "stopped";
  return REVIEWED[review?.decision] ?? (exit ? "failed" : "done");
}

/**
 * A call with its result. Either may be missing: `pending` says why there is no result.
 * @param {{call?: ToolCall, result?: Row, pending?: string}} parts
 * @param {Set<string>} opened
 * @param {string} key
 */
export function toolCall({ call, result, pending }, opened, key) {
  const outcome = result ? outcomeOf(result) : pending;
  const edited = result?.review?.decision === "edit" && result.review;
  const ran = edited || call;
  const gist = ran && (isObject(ran.args) ? JSON.stringify(ran.args) : String(ran.args ?? ""));
  const summary = [
    h("strong", {}, ran?.name ?? result?.name ?? "tool"),
    h("span", { class: "preview" }, gist?.slice(0, GIST_LENGTH)),
    edited && h("span", { class: "tag" }, "edited"),
    h("span", { class: `outcome ${outcome}` }, outcome),
  ];
  const inside = () => [
    ran && [h("h4", {}, edited ? "Arguments that ran" : "Arguments"), jsonView(ran.args, 2)],
    edited && call && [h("h4", {}, "Arguments that the model gave"), jsonView(call.args, 2)],
    result && [
      h("h4", {}, result.truncated ? "Result, truncated" : "Result"),
      h("pre", { tabindex: 0 }, result.out),
      media(result),
    ],
  ];
  return disclosure("call", summary, inside, opened, key);
}
