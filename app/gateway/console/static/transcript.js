// The stored rows of a conversation: its newest page, and the older ones that have been asked for.

import { get, path } from "./api.js";
import { prepare } from "./markdown.js";
import { serial } from "./timing.js";

const PAGE = 40;

export const isPrompt = (row) => row.role === "user" && !row.note;

export class Transcript {
  /** Oldest first, or null until the first page has come. */
  rows = null;
  /** The cursor of the page before the oldest row, if there is one. */
  before = null;
  #url;
  #signal;

  constructor(id, signal) {
    this.#url = path`api/threads/${id}/transcript?markers=true&limit=${PAGE}`;
    this.#signal = signal;
  }

  refresh = serial(async () => {
    const { messages, before } = await this.#page("");
    const joint = before ? (this.rows ?? []).findIndex((row) => row.id === messages[0].id) : -1;
    if (joint <= 0) this.before = before;
    this.rows = joint > 0 ? [...this.rows.slice(0, joint), ...messages] : messages;
  });

  async older() {
    const cursor = this.before;
    const { messages, before } = await this.#page(path`&before=${cursor}`);
    if (cursor === this.before) [this.rows, this.before] = [[...messages, ...this.rows], before];
  }

  async #page(query) {
    const page = await get(this.#url + query, this.#signal);
    await prepare(
      page.messages.filter((row) => row.role === "assistant" && !row.error).map((row) => row.text),
    );
    return page;
  }
}
