// How each kind of row in a conversation looks.

import { h } from "./dom.js";
import { isObject, shortId } from "./format.js";
import { jsonView } from "./json-view.js";
import { link } from "./router.js";

const GIST_LENGTH = 120;

const verbatim = (text) => h("p", { class: "verbatim", dir: "auto" }, text);

export const prompt = (row) =>
  h("article", { class: "prompt", "aria-label": "User" }, verbatim(row.text));

export const reply = (row, prose, calls) =>
  h(
    "article",
    { class: "reply", "aria-label": "Assistant" },
    prose,
    calls,
    row.cut_off && h("p", { class: "faint small" }, "Stopped before the end"),
  );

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

export const failure = ({ type, message, snapshot_checkpoint_id: snapshot }, threadId) =>
  h(
    "article",
    { class: "card failure" },
    h("h3", {}, "This turn failed", h("code", {}, type)),
    verbatim(message),
    snapshot && h("a", { href: link(threadId, "history", snapshot) }, "The checkpoint from before"),
  );

/** A call with its result. Either may be missing. The inside is built when it is opened. */
export function toolCall(call, result, isLive, opened) {
  const key = call?.id ?? result?.id;
  const state = !result
    ? isLive
      ? "running"
      : "no result"
    : result.cut_off
      ? "stopped"
      : result.exit
        ? "failed"
        : "done";
  const gist = call && (isObject(call.args) ? JSON.stringify(call.args) : String(call.args ?? ""));
  const details = h(
    "details",
    { class: "call" },
    h(
      "summary",
      {},
      h("strong", {}, call?.name ?? result?.name ?? "tool"),
      h("span", { class: "preview" }, gist?.slice(0, GIST_LENGTH)),
      h("span", { class: `outcome ${state}` }, state),
    ),
  );
  const build = () =>
    details.append(
      h(
        "div",
        {},
        call && [h("h4", {}, "Arguments"), jsonView(call.args, 2)],
        result && [
          h("h4", {}, result.truncated ? "Result, truncated" : "Result"),
          h("pre", { tabindex: 0 }, result.out),
        ],
      ),
    );
  details.addEventListener("toggle", () => {
    opened[details.open ? "add" : "delete"](key);
    if (details.children.length === 1) build();
  });
  if ((details.open = opened.has(key))) build();
  return details;
}
