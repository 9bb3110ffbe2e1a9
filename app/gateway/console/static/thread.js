// The open thread: what is known of it, and what can be done to it.

import { get, path, post, remove, request } from "./api.js";
import { report } from "./dialogs.js";
import { titleOf } from "./format.js";
import { serial } from "./timing.js";

/** The events of all the user's threads, as `event`; `changed` with an id; `missed` after a gap. */
export const news = new EventTarget();

export const tell = (target, name, detail) =>
  target.dispatchEvent(new CustomEvent(name, { detail }));
export function listen(target, name, listener, signal) {
  const onEvent = async (event) => {
    try {
      await listener(event.detail);
    } catch (error) {
      report(error);
    }
  };
  target.addEventListener(name, onEvent, { signal });
}

export const createThread = async () => {
  const { thread_id: id } = await post("threads");
  tell(news, "changed", id);
  return id;
};

const STREAMED = {
  stream_mode: ["messages-tuple", "custom"],
  stream_subgraphs: true,
  multitask_strategy: "reject",
};
/** A stop keeps the text of a reply. Before there is any, it leaves the question open. */
const WITHIN_A_TURN = { keep_stopped_turn: true, keep_stopped_question: true };

/** Tells `facts` when they have been read again, and passes on each `event` of this thread. */
export class Thread extends EventTarget {
  /** @type {any} */
  facts = null;

  constructor(id, signal) {
    super();
    this.id = id;
    this.refresh = serial(async () => {
      this.facts = await get(path`api/console/threads/${id}`, signal);
      tell(this, "facts");
    });
  }

  get assistant() {
    return this.facts.assistant_id ?? this.facts.graph_id;
  }

  get isBusy() {
    return this.facts.status === "busy";
  }

  /** Whether the server could run or edit it now. */
  get isWritable() {
    return !this.isBusy && !this.facts.degraded && !this.facts.conflict;
  }

  say(text, assistant) {
    const body = { text, assistant_id: assistant, stream_subgraphs: true };
    return this.#change(path`api/threads/${this.id}/turns`, body);
  }

  /** It is refused if another prompt has come since `prompt`. */
  retry(prompt, text) {
    const body = { text, prompt_id: prompt.id, stream_subgraphs: true };
    return this.#change(path`api/threads/${this.id}/retry`, body);
  }

  answer(interruptId, value) {
    const command = { resume: { [interruptId]: value } };
    return this.run({ ...WITHIN_A_TURN, command, checkpoint_id: this.facts.answer_at });
  }

  proceed() {
    return this.run(WITHIN_A_TURN);
  }

  /** With the config and the context of the last run, which the rest of that run may need. */
  run(options) {
    const asBefore = this.facts && { ...this.facts.settings, assistant_id: this.assistant };
    return this.#change(path`threads/${this.id}/runs`, { ...asBefore, ...STREAMED, ...options });
  }

  stop() {
    return this.#change(path`threads/${this.id}/runs/${this.facts.run_id}/cancel`);
  }

  rename(title) {
    return this.#change(path`api/threads/${this.id}/rename`, { title });
  }

  convert() {
    return this.#change(path`api/threads/${this.id}/convert`, { to: "full" });
  }

  patch(edit) {
    return this.#change(path`api/console/threads/${this.id}/state`, edit);
  }

  async delete() {
    await remove(path`threads/${this.id}`);
    tell(news, "changed", this.id);
  }

  async export() {
    const response = await request("GET", path`api/threads/${this.id}/export`);
    return new File([await response.blob()], `${titleOf(this.facts).slice(0, 60)}.md`, {
      type: "text/markdown",
    });
  }

  async #change(url, body) {
    const answer = await post(url, body);
    tell(news, "changed", this.id);
    await this.refresh().catch(() => {}); // the change is made, so its caller must not think otherwise
    return answer;
  }
}
