// The stored rows of a conversation: its newest page, and the older ones that have been asked for.
// @ts-check

import { get, path } from "./api.js";
import { prepare } from "./markdown.js";
import { serial } from "./timing.js";

/**
 * @typedef {{id: string, name: string, args: any, index?: number}} ToolCall
 * @typedef {{type: string, text?: string, url?: string}} Block
 * @typedef {{id: string, role: string, calls?: ToolCall[], blocks?: Block[], [field: string]: any}} Row
 */

const PAGE = 40;

/** @param {Row} row */
export const isPrompt = (row) => row.role === "user" && !row.note;

/**
 * Return for each row the results of its calls. A result belongs to the nearest call before it
 * that has its id, since some models use an id again.
 * @param {Row[]} rows
 */
export function resultsOf(rows) {
  const results = new Map();
  /** @type {Map<string, {own: (Row | undefined)[], index: number}[]>} */
  const open = new Map();
  for (const row of rows) {
    const calls = row.calls ?? [];
    /** @type {(Row | undefined)[]} */
    const own = calls.map(() => undefined);
    results.set(row, own);
    for (const { id } of calls) open.set(id, []);
    calls.forEach(({ id }, index) => open.get(id)?.push({ own, index }));
    const call = row.role === "tool" && open.get(row.tool_call_id)?.shift();
    if (call) call.own[call.index] = row;
  }
  return results;
}

export class Transcript {
  /**
   * Oldest first, or null until the first page has come.
   * @type {Row[] | null}
   */
  rows = null;
  /**
   * The cursor of the page before the oldest row, if there is one.
   * @type {string | null}
   */
  before = null;
  /**
   * The last prompt, which in a long turn is older than all rows.
   * @type {Row | null}
   */
  prompt = null;
  #id;
  #url;
  #signal;

  /**
   * @param {string} id
   * @param {AbortSignal} signal
   */
  constructor(id, signal) {
    this.#url = path`api/threads/${id}/transcript?markers=true&blocks=true&limit=${PAGE}`;
    this.#id = id;
    this.#signal = signal;
  }

  refresh = serial(async () => {
    const { messages, before } = await this.#page("");
    const prompt = messages.findLast(isPrompt) ?? (before ? await this.#olderPrompt() : null);
    const stored = this.rows ?? [];
    const joint = before ? stored.findIndex((row) => row.id === messages[0].id) : -1;
    if (joint <= 0) this.before = before;
    this.rows = joint > 0 ? [...stored.slice(0, joint), ...messages] : messages;
    this.prompt = prompt;
  });

  async older() {
    const cursor = this.before;
    if (!cursor) return;
    const { messages, before } = await this.#page(path`&before=${cursor}`);
    if (cursor === this.before)
      [this.rows, this.before] = [[...messages, ...(this.rows ?? [])], before];
  }

  #olderPrompt() {
    return get(path`api/console/threads/${this.#id}/prompt`, this.#signal);
  }

  /** @param {string} query */
  async #page(query) {
    /** @type {{messages: Row[], before: string}} */
    const page = await get(this.#url + query, this.#signal);
    await prepare(
      page.messages.filter((row) => row.role === "assistant" && !row.error).map((row) => row.text),
    );
    return page;
  }
}
