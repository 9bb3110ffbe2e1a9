// A run as it happens: the replies that are being written, and what it is waiting for.
// @ts-check

import { path } from "./api.js";
import { textOf } from "./format.js";
import { follow } from "./streams.js";

/** @import { Block, ToolCall } from "./transcript.js" */

/** @type {Record<string, string>} */
const CAUSES = {
  RATE_LIMIT: "The model is rate limited",
  TIMEOUT: "The model timed out",
  SERVER: "The model’s server failed",
  TRANSPORT: "The connection to the model broke",
};

/** `onChange` is told whether a new message has begun, which means that the last is stored. */
export class LiveTurn {
  notice = "";
  /** Whether it is known to have ended. Its replies stay until the stored ones are there. */
  isOver = false;
  #replies = new Map();
  #discarded = new Set();
  #onChange;

  /**
   * @param {string} threadId
   * @param {string} runId
   * @param {AbortSignal} signal
   * @param {(hasBegun: boolean) => void} onChange
   */
  constructor(threadId, runId, signal, onChange) {
    this.runId = runId;
    this.#onChange = onChange;
    const url = path`threads/${threadId}/runs/${runId}/stream?stream_mode=messages-tuple,custom`;
    this.ended = follow(url, {
      signal,
      after: "-1",
      onEvent: (name, data) => this.#take(name, data),
    });
  }

  /** In the form of a transcript's rows. */
  get rows() {
    return [...this.#replies.values()].filter((row) => !this.#discarded.has(row.id));
  }

  /**
   * Take a turn event. One that a graph emits comes on the run's stream too, if that has `custom`.
   * @param {string} type
   * @param {any} data
   */
  hear(type, data) {
    for (const id of Array.isArray(data.discard) ? data.discard : []) this.#discarded.add(id);
    if (type === "model.retry") {
      const status = data.failure?.status ? ` (${data.failure.status})` : "";
      this.notice = `${CAUSES[data.failure?.code] ?? "The model failed"}${status}: retry ${data.retry} of ${data.max_retries}`;
    }
    if (type === "turn.ended") this.isOver = true;
    this.#onChange(false);
  }

  /**
   * @param {string} name
   * @param {any} data
   */
  #take(name, data) {
    const [mode, ...namespace] = name.split("|");
    if (namespace.some((part) => part.startsWith("tools:"))) return; // an agent that a tool calls
    if (mode === "messages") this.#add(data[0]);
    else if (mode === "metadata")
      this.#replies.clear(); // after a crash, a step's tokens come again
    else if (mode === "error") this.hear("turn.ended", {});
    else if (mode === "custom" && /^model\./.test(data?.type)) this.hear(data.type, data);
  }

  /** @param {Record<string, any>} message */
  #add(message) {
    const { id, type } = message;
    const [isNew, text] = [!this.#replies.has(id), textOf(message.content)];
    if (type === "tool") {
      const result = {
        tool_call_id: message.tool_call_id,
        name: message.name,
        out: text,
        exit: +(message.status === "error"),
      };
      this.#replies.set(id, { id, role: "tool", calls: [], ...result });
    } else if (type === "ai") {
      const [calls, blocks] = [message.tool_calls ?? [], withReasoning([], message)];
      this.#replies.set(id, { id, role: "assistant", text, calls, blocks });
    } else if (type === "AIMessageChunk") {
      const row = this.#replies.get(id) ?? { id, role: "assistant", text: "", calls: [] };
      this.#replies.set(id, {
        ...row,
        text: row.text + text,
        blocks: withReasoning(row.blocks ?? [], message),
        calls: withChunks(row.calls, message.tool_call_chunks ?? []),
      });
    }
    if (text && !this.#discarded.has(id)) this.notice = "";
    this.#onChange(isNew);
  }
}

/**
 * Providers differ in where they put it. Media are shown once their message is stored.
 * @type {(blocks: Block[], message: Record<string, any>) => Block[]}
 */
function withReasoning(blocks, { content, additional_kwargs: extra }) {
  const pieces = (Array.isArray(content) ? content : [])
    .filter((block) => ["reasoning", "thinking"].includes(block?.type))
    .flatMap(
      (block) =>
        block.reasoning ??
        block.thinking ??
        block.summary?.map((/** @type {Block} */ part) => part.text),
    );
  const text = [blocks[0]?.text, extra?.reasoning_content, ...pieces].join("");
  return text ? [{ type: "reasoning", text }] : [];
}

/**
 * While a call is being written, its arguments are a text that is not yet JSON.
 * @type {(calls: ToolCall[], chunks: ToolCall[]) => ToolCall[]}
 */
function withChunks(calls, chunks) {
  const merged = calls.map((call) => ({ ...call }));
  for (const { index, id, name, args } of chunks) {
    const call = index != null && merged.find((each) => each.index === index);
    if (call) call.args += args ?? "";
    else merged.push({ index, id, name, args: args ?? "" });
  }
  return merged;
}
