// A conversation: its stored rows, the turn that is running, and the box to go on with.

import { get, path } from "./api.js";
import { composer } from "./composer.js";
import { ask, attempt, report } from "./dialogs.js";
import { arrange, button, empty, field, h, memo, onEnter, show } from "./dom.js";
import { jsonView } from "./json-view.js";
import { LiveTurn } from "./live-turn.js";
import { Prose } from "./markdown.js";
import { breakpoint, question } from "./pause.js";
import * as look from "./rows.js";
import { listen } from "./thread.js";
import { perFrame, serial } from "./timing.js";
import { isPrompt, Transcript } from "./transcript.js";
import { showFailure } from "./trouble.js";

/** Within this many pixels of the end, the view follows what is added. */
const NEAR_THE_END = 60;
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
  #openedCalls = new Set();
  #followsEnd = true;

  #log = h("div", { class: "log", role: "log", "aria-label": "Conversation" });
  #progress = h("p", { class: "progress", role: "status" });
  #end = h("div", { class: "log" });
  #earlier = button(
    "Show earlier",
    attempt(() => this.#showEarlier()),
    { class: "plain earlier", hidden: true },
  );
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
      top = scroller.scrollTop;
    });
    scroller.addEventListener(
      "click",
      (event) => event.target.closest("summary") && (this.#followsEnd = false),
    );
    const observer = new ResizeObserver(
      () => this.#followsEnd && (scroller.scrollTop = scroller.scrollHeight),
    );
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

  /** Show `text` at once: after the last prompt, or with `replaces` in its place. */
  async #send(send, text, replaces = false) {
    this.#sent =
      text === null
        ? null
        : { text, replaces, after: this.#transcript.rows?.findLast(isPrompt)?.id };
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

  #retry = attempt((row) => this.#send(() => this.#thread.retry(), row.text, true));

  #edit(row) {
    const text = h(
      "textarea",
      { rows: 5, dir: "auto", onkeydown: onEnter(() => text.form.requestSubmit()) },
      row.text,
    );
    ask({
      title: "Edit and resend",
      body: field(
        "Prompt",
        text,
        "The earlier answer stays in the history, on a branch of its own.",
      ),
      action: "Resend",
      submit: () => this.#send(() => this.#thread.retry(text.value), text.value, true),
    });
    text.setSelectionRange(row.text.length, row.text.length);
  }

  async #showEarlier() {
    await this.#transcript.older();
    const below = this.#scroller.scrollHeight - this.#scroller.scrollTop;
    this.#followsEnd = false;
    this.#draw();
    this.#scroller.scrollTop = this.#scroller.scrollHeight - below;
  }

  #rows() {
    let rows = this.#transcript.rows ?? [];
    const last = rows.findLastIndex(isPrompt);
    if (this.#sent && rows[last]?.id === this.#sent.after) {
      rows = [
        ...(this.#sent.replaces ? rows.slice(0, last) : rows),
        { id: "sent", role: "user", text: this.#sent.text },
      ];
    }
    const stored = new Set(rows.map((row) => row.id));
    return [...rows, ...(this.#turn?.rows ?? []).filter((row) => !stored.has(row.id))];
  }

  #drawSoon = perFrame(() => this.#draw());

  #draw() {
    const rows = this.#state ? [] : this.#rows();
    const isLive = this.#turn ? !this.#turn.isOver : Boolean(this.#sent);
    const results = new Map(
      rows.filter((row) => row.role === "tool").map((row) => [row.tool_call_id, row]),
    );
    const called = new Set(rows.flatMap((row) => row.calls ?? []).map((call) => call.id));
    const shown = rows.filter((row) => row.role !== "tool" || !called.has(row.tool_call_id));
    const elements = shown.map((row) => this.#element(row, results, isLive));
    if (this.#state)
      elements.push(this.#made("state", this.#state, () => stateCard(this.#state.values)));
    if (!elements.length && this.#transcript.rows && !isLive) {
      elements.push(
        this.#made("empty", null, () => empty("Nothing here yet", "Write below to begin.")),
      );
    }
    arrange(this.#log, elements);
    this.#log.ariaBusy = isLive;
    this.#earlier.hidden = !this.#transcript.before;
    const progress = isLive ? this.#turn?.notice || "Running" : "";
    if (this.#progress.textContent !== progress) show(this.#progress, progress);
    const focused = this.#end.querySelector(":focus-visible");
    arrange(this.#end, this.#turn || this.#sent || this.#thread.isBusy ? [] : this.#ending(rows));
    if (focused && !focused.isConnected) this.element.querySelector("#composer").focus();
  }

  #element(row, results, isLive) {
    const answers = (row.calls ?? []).map((call) => results.get(call.id));
    return this.#made(
      `row ${row.id}`,
      [row, answers, answers.includes(undefined) && isLive],
      () => {
        if (row.failure) return look.failure(row.failure, this.#thread.id);
        if (row.kind === "compaction") return look.compaction(row, this.#thread.id);
        if (row.note) return look.note(row);
        if (row.role === "user") return look.prompt(row);
        if (row.role === "tool") return look.toolCall(null, row, isLive, this.#openedCalls);
        if (!this.#prose.has(row.id)) this.#prose.set(row.id, new Prose());
        const calls = row.calls.map((call, index) =>
          look.toolCall(call, answers[index], isLive, this.#openedCalls),
        );
        return look.reply(row, row.text && this.#prose.get(row.id).set(row.text), calls);
      },
    );
  }

  /** What follows the rows of a thread at rest. */
  #ending(rows) {
    const thread = this.#thread;
    const { error, interrupts, next, status } = thread.facts;
    const prompt = thread.isWritable && rows.findLast(isPrompt);
    const isUntold = error && !rows.some((row) => row.failure?.message === error.message);
    return [
      isUntold &&
        this.#made("error", error, () => look.failure({ ...error, type: error.error }, thread.id)),
      ...interrupts.map((each) =>
        this.#made(`interrupt ${each.id}`, [each, thread.isWritable], () => question(thread, each)),
      ),
      status === "interrupted" &&
        !interrupts.length &&
        next.length > 0 &&
        this.#made("breakpoint", next, () => breakpoint(thread)),
      prompt &&
        this.#made("again", prompt, () =>
          h(
            "div",
            { class: "again" },
            button("Retry", () => this.#retry(prompt), { symbol: "retry", class: "plain" }),
            button("Edit and resend", () => this.#edit(prompt), { symbol: "edit", class: "plain" }),
          ),
        ),
    ].filter(Boolean);
  }
}

const stateCard = (values) =>
  h(
    "section",
    { "aria-label": "State" },
    h("h3", {}, "State"),
    h("div", { class: "box state" }, jsonView(values, 2)),
  );
