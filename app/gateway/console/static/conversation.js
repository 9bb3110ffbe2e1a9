// A conversation: its stored rows, the turn that is running, and the box to go on with.

import { get, path } from "./api.js";
import { approvalOf } from "./approvals.js";
import { composer } from "./composer.js";
import { attempt, report } from "./dialogs.js";
import { arrange, button, empty, h, memo, show } from "./dom.js";
import { callEdits } from "./edits.js";
import { isSame } from "./json-schema.js";
import { jsonView } from "./json-view.js";
import { LiveTurn } from "./live-turn.js";
import { Prose } from "./markdown.js";
import { breakpoint, question } from "./pause.js";
import { editPrompt } from "./prompt-editor.js";
import * as look from "./rows.js";
import { listen } from "./thread.js";
import { perFrame, serial } from "./timing.js";
import { isPrompt, resultsOf, Transcript } from "./transcript.js";
import { showFailure } from "./trouble.js";
import { turnUsage } from "./usage.js";

/** Within this many pixels of the end, the view follows what is added. */
const NEAR_THE_END = 60;
/** Within this many of the start, scrolling up loads older rows. */
const NEAR_THE_START = 300;
const POLL_MILLISECONDS = 2000;

/** The page says so itself when its thread has been deleted. */
const reportUnlessGone = (error) => error.status === 404 || report(error);

export const conversation = (thread, signal) => new Conversation(thread, signal).element;

class Conversation {
  #thread;
  #signal;
  #transcript;
  #turn = null;
  #finishedRuns = new Set();
  /** A prompt that is sent and not yet in the transcript, and the last one that was. */
  #sent = null;
  /** The values of a graph without messages. */
  #state;
  #made = memo();
  #prose = new Map();
  #opened = new Set();
  #followsEnd = true;
  #withUsage;
  #withEdit;

  #log = h("div", { class: "log", role: "log", "aria-label": "Conversation" });
  #progress = h("p", { class: "progress", role: "status" });
  #end = h("div", { class: "log" });
  #earlier = button("Show earlier", () => this.#showEarlier(), {
    class: "plain earlier",
    hidden: true,
  });
  #column = h("div", { class: "column" }, this.#earlier, this.#log, this.#progress, this.#end);
  #scroller = h("div", { class: "scroll", tabindex: 0 }, this.#column);

  constructor(thread, signal) {
    [this.#thread, this.#signal, this.#transcript] = [
      thread,
      signal,
      new Transcript(thread.id, signal),
    ];
    const form = composer(thread, signal, (send, text) => this.#send(() => send(thread), text));
    this.element = h("div", { class: "conversation" }, this.#scroller, form);
    this.#withUsage = turnUsage(thread, signal, () => this.#draw());
    this.#withEdit = callEdits(thread, signal, () => this.#draw());
    this.#keepToTheEnd();
    listen(thread, "facts", () => this.#sync(), signal);
    listen(
      thread,
      "event",
      ({ run_id: runId, type, data }) => runId === this.#turn?.runId && this.#turn.hear(type, data),
      signal,
    );
    this.#sync();
  }

  #keepToTheEnd() {
    const scroller = this.#scroller;
    let top = 0;
    scroller.addEventListener("scroll", () => {
      const isNear =
        scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < NEAR_THE_END;
      if (isNear || scroller.scrollTop < top) this.#followsEnd = isNear;
      const isGoingBack = !isNear && scroller.scrollTop < Math.min(top, NEAR_THE_START);
      if (isGoingBack && this.#transcript.before) this.#showEarlier();
      top = scroller.scrollTop;
    });
    scroller.addEventListener(
      "click",
      (event) => event.target.closest("summary") && (this.#followsEnd = false),
    );
    const observer = new ResizeObserver(() => {
      if (!this.#followsEnd) return;
      scroller.scrollTop = scroller.scrollHeight;
      scroller.querySelector(".question .field :focus")?.scrollIntoView({ block: "nearest" });
    });
    [this.#column, scroller].forEach((element) => observer.observe(element));
  }

  #sync() {
    const runId = this.#thread.facts.run_id;
    if (runId && !this.#turn && !this.#finishedRuns.has(runId))
      this.#follow(runId).catch(reportUnlessGone);
    this.#reload();
  }

  async #follow(runId) {
    const onChange = (hasBegun) => {
      if (hasBegun) this.#reload();
      this.#drawSoon();
    };
    const turn = (this.#turn = new LiveTurn(this.#thread.id, runId, this.#signal, onChange));
    // Another client's run may stream no messages, and a graph may have none.
    const timer = setInterval(
      () => turn.rows.length || document.hidden || this.#reload(),
      POLL_MILLISECONDS,
    );
    await turn.ended.catch(() => {}); // a run that is rolled back is gone, and so may its thread be
    clearInterval(timer);
    this.#finishedRuns.add(runId);
    turn.isOver = true;
    await this.#reload();
    this.#turn = this.#sent = null;
    if (!this.#signal.aborted) await this.#thread.refresh();
  }

  #reload = serial(async () => {
    const thread = this.#thread;
    try {
      if (thread.facts.has_messages !== false) await this.#transcript.refresh();
      const mayHaveState =
        thread.facts.has_messages === false ||
        (thread.facts.degraded && !this.#transcript.rows.length);
      this.#state = mayHaveState
        ? await get(path`threads/${thread.id}/state?select=values`, this.#signal)
        : null;
      this.#draw();
    } catch (error) {
      if (this.#transcript.rows || this.#state) reportUnlessGone(error);
      else showFailure(this.#log, "The conversation cannot be read")(error);
    }
  });

  /** Show `text` at once: after the last prompt, or in place of the prompt `replaces`. */
  async #send(send, text, replaces = null) {
    this.#sent =
      text === null ? null : { text, replaces, after: (replaces ?? this.#transcript.prompt)?.id };
    this.#followsEnd = true;
    this.#draw();
    try {
      await send();
      if (this.#turn) return;
      await this.#reload(); // the run has ended already
    } finally {
      if (!this.#turn) this.#sent = null;
      this.#draw();
    }
  }

  /** Without `text` the prompt is sent as it was. */
  #resend(prompt, text) {
    return this.#send(() => this.#thread.retry(prompt, text), text ?? prompt.text, prompt);
  }

  #retry = attempt((prompt) => this.#resend(prompt));

  #showEarlier = attempt(async () => {
    await this.#transcript.older();
    const below = this.#scroller.scrollHeight - this.#scroller.scrollTop;
    this.#followsEnd = false;
    this.#draw();
    this.#scroller.scrollTop = this.#scroller.scrollHeight - below;
  });

  #rows() {
    let rows = this.#transcript.rows ?? [];
    if (this.#sent && this.#transcript.prompt?.id === this.#sent.after) {
      const { text, replaces } = this.#sent;
      if (replaces) rows = rows.slice(0, Math.max(0, rows.findLastIndex(isPrompt)));
      rows = [...rows, { id: "sent", role: "user", text, blocks: replaces?.blocks }];
    }
    const stored = new Set(rows.map((row) => row.id));
    return [...rows, ...(this.#turn?.rows ?? []).filter((row) => !stored.has(row.id))];
  }

  #drawSoon = perFrame(() => this.#draw());

  #draw() {
    const rows = this.#state ? [] : this.#rows();
    const isLive = this.#turn ? !this.#turn.isOver : Boolean(this.#sent);
    const results = resultsOf(rows);
    const paired = new Set([...results.values()].flat());
    const shown = rows.filter((row) => !paired.has(row));
    const current = shown.findLast((row) => row.calls?.length || isPrompt(row));
    const elements = shown.map((row) => {
      const calls = (row.calls ?? []).map((call, index) => {
        const result = results.get(row)[index];
        if (result) return { call, result: this.#withEdit(row, result) };
        return { call, pending: row === current ? this.#pending(call, isLive) : "no result" };
      });
      return this.#made(`row ${row.id}`, signatureOf([row, calls]), () =>
        this.#element(row, calls),
      );
    });
    if (this.#state)
      elements.push(this.#made("state", this.#state, () => stateCard(this.#state.values)));
    if (!elements.length && this.#transcript.rows && !isLive) {
      elements.push(
        this.#made("empty", null, () => empty("Nothing here yet", "Write below to begin.")),
      );
    }
    arrange(this.#log, this.#withUsage(shown, elements));
    this.#log.ariaBusy = isLive;
    this.#earlier.hidden = !this.#transcript.before;
    const progress = isLive ? this.#turn?.notice || "Running" : "";
    if (this.#progress.textContent !== progress) show(this.#progress, progress);
    this.#drawEnding(rows);
  }

  /** Say why a call of the latest reply has no result. */
  #pending(call, isLive) {
    const { interrupts } = this.#thread.facts;
    if (isLive) return "running";
    if (!interrupts.length) return "no result";
    const asked = interrupts.flatMap((each) => approvalOf(each)?.calls ?? []);
    const isAsked = asked.some(({ id, name, args }) =>
      id ? id === call.id : name === call.name && isSame(args, call.args),
    );
    return isAsked ? "awaiting approval" : "waiting";
  }

  #element(row, calls) {
    const opened = this.#opened;
    if (row.failure) return look.failure(row.failure, this.#thread.id);
    if (row.kind === "compaction") return look.compaction(row, this.#thread.id);
    if (row.note) return look.note(row);
    if (row.role === "user") return look.prompt(row);
    if (row.role === "tool") return look.toolCall({ result: row }, opened, row.id);
    if (!this.#prose.has(row.id)) this.#prose.set(row.id, new Prose());
    const shown = calls.map((each, index) => look.toolCall(each, opened, `${row.id} ${index}`));
    return look.reply(row, row.text && this.#prose.get(row.id).set(row.text), shown, opened);
  }

  #drawEnding(rows) {
    const focused = this.#end.querySelector(":focus-visible");
    const before = this.#end.querySelector(".question");
    arrange(this.#end, this.#turn || this.#sent || this.#thread.isBusy ? [] : this.#ending(rows));
    const box = this.element.querySelector("#composer");
    if (focused && !focused.isConnected) box.focus();
    // A “yes” typed into the composer would be a new prompt. No button takes the focus, since a
    // stray Enter must approve nothing.
    const asked = this.#end.querySelector(".question");
    if (asked && asked !== before && box.matches(":focus:placeholder-shown"))
      (asked.querySelector(":is(textarea, select):not(.approval *)") ?? asked).focus();
  }

  /** What follows the rows of a thread at rest. */
  #ending(rows) {
    const thread = this.#thread;
    const {
      error,
      interrupts,
      next,
      broke_off: brokeOff,
      answer_at: answerAt,
      finished,
    } = thread.facts;
    const prompt = thread.isWritable && !this.#state && this.#transcript.prompt;
    const isUntold = error && !rows.some((row) => row.failure?.message === error.message);
    const edit = () => editPrompt(thread.id, prompt, (text) => this.#resend(prompt, text));
    return [
      isUntold &&
        this.#made("error", error, () => look.failure({ ...error, type: error.error }, thread.id)),
      brokeOff === "stopped" &&
        !rows.at(-1)?.cut_off &&
        this.#made("stopped", null, () =>
          h("p", { class: "faint small" }, "This turn was stopped"),
        ),
      ...interrupts.map((each) =>
        this.#made(`interrupt ${each.id}`, [each, thread.isWritable, finished?.[each.id]], () =>
          question(thread, each),
        ),
      ),
      (interrupts.length ? brokeOff : next.length > 0) &&
        this.#made("breakpoint", [next, interrupts.length, error, answerAt], () =>
          breakpoint(thread),
        ),
      prompt &&
        this.#made("again", signatureOf(prompt), () =>
          h(
            "div",
            { class: "again" },
            button("Retry", () => this.#retry(prompt), { symbol: "retry", class: "plain" }),
            button("Edit and resend", edit, { symbol: "edit", class: "plain" }),
          ),
        ),
    ].filter(Boolean);
  }
}

/** Rows are compared at every frame of a reply, so of an image only its length and end count. */
const signatureOf = (data) =>
  JSON.stringify(data, (key, value) =>
    key === "url" && value?.startsWith?.("data:") ? [value.length, value.slice(-64)] : value,
  );

const stateCard = (values) =>
  h(
    "section",
    { "aria-label": "State" },
    h("h3", {}, "State"),
    h("div", { class: "box state" }, jsonView(values, 2)),
  );
