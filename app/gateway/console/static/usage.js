// What a thread, and each of its turns, has used of models.

import { get, path } from "./api.js";
import { h, memo } from "./dom.js";
import { number } from "./format.js";
import { serial } from "./timing.js";
import { isPrompt } from "./transcript.js";

const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;

function money({ cost, priced_cost: priced, currency, unpriced_models: unpriced }) {
  if (!currency) return null;
  const digits = { maximumSignificantDigits: 3, maximumFractionDigits: 2 };
  const rounding = { ...digits, roundingPriority: /** @type {const} */ ("morePrecision") };
  const amount = `${Number(priced).toLocaleString("en", rounding)} ${currency}`;
  if (cost !== null) return amount;
  return `${Number(priced) ? `${amount}, and ` : ""}no price for ${unpriced.join(", ")}`;
}

const side = (count, name, parts) => {
  const told = Object.entries(parts).filter(([, tokens]) => tokens);
  const within = told.map(([kind, tokens]) => `${number(tokens)} ${kind}`).join(", ");
  return `${number(count)} ${name}${within && ` (${within})`}`;
};

const sides = (usage) => [
  side(usage.input_tokens, "in", {
    cached: usage.cached_tokens,
    "written to cache": usage.cache_write_tokens,
  }),
  side(usage.output_tokens, "out", { reasoning: usage.reasoning_tokens }),
];

function line(tag, usage, tokens) {
  const unknown = usage.unreported_calls;
  const parts = [
    ...(usage.total_tokens ? [...tokens, money(usage)] : []),
    unknown && `${counted(unknown, "call")} with unknown tokens`,
  ].filter(Boolean);
  const title = Object.entries(usage.models)
    .map(([name, each]) => `${name}: ${[counted(each.calls, "call"), ...sides(each)].join(", ")}`)
    .join("\n");
  const kind = tag === "p" ? "usage faint small" : "usage";
  return parts.length > 0 && h(tag, { class: kind, title }, parts.join(" · "));
}

/** For a thread's heading. */
export const threadUsage = ({ usage }) =>
  line("span", usage, [counted(usage.total_tokens, "token")]);

/** Return a function that puts a line below each turn, among the elements of a conversation's rows. */
export function turnUsage(thread, signal, redraw) {
  const made = memo();
  let turns = new Map();
  let asked = null;
  let oldest = null;
  const load = serial(async () => {
    try {
      const url = path`api/console/threads/${thread.id}/usage?oldest=${oldest}`;
      turns = new Map(Object.entries(await get(url, signal)));
      redraw();
    } catch {
      // The conversation itself tells of a thread that cannot be read.
    }
  });
  return (rows, elements) => {
    const prompts = rows.filter(isPrompt).map((row) => row.id);
    const { usage } = thread.facts;
    const wanted = JSON.stringify([prompts, usage]);
    if (usage.calls && prompts.length && wanted !== asked && (!thread.isBusy || !asked)) {
      [asked, oldest] = [wanted, prompts[0]];
      load();
    }
    let prompt = null;
    return elements.flatMap((element, index) => {
      if (rows[index] && isPrompt(rows[index])) prompt = rows[index].id;
      const next = rows[index + 1];
      const used = (next ? isPrompt(next) : !thread.isBusy) && turns.get(prompt);
      return [element, used && made(prompt, used, () => line("p", used, sides(used)))].filter(
        Boolean,
      );
    });
  };
}
