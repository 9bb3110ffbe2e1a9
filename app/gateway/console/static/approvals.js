// Interrupts that ask about tool calls: which decisions each call allows, and how they are sent.
// @ts-check

import { isObject } from "./format.js";
import { choicesOf, resolved, variantsOf } from "./json-schema.js";

/** @import { Schema } from "./json-schema.js" */
/**
 * @typedef {{id: string, value: any, response_schema?: Schema}} Interrupt
 * @typedef {"approve" | "edit" | "reject" | "respond" | "ignore"} Kind
 * @typedef {{kind: Kind, given?: any}} Decision `given` is the arguments of an edit, or a message.
 * @typedef {{name: string, args: any}} Action
 *
 * @typedef {object} Call
 * @property {string} name
 * @property {any} args
 * @property {Kind[]} allowed
 * @property {string} [id]
 * @property {Action} [ran] What an earlier answer has run. Approving it again keeps its result.
 * @property {string} [description]
 * @property {Schema} [schema] Of its arguments.
 * @property {Schema} [root] What the references in `schema` refer to.
 *
 * @typedef {{calls: Call[], answer: (decisions: Decision[]) => any}} Approval
 */

/** @type {Kind[]} */
const KINDS = ["approve", "edit", "reject", "respond"];

/** @type {[Kind, string, string][]} With its flag in Agent Inbox's request, and its type there. */
const INBOX_KINDS = [
  ["approve", "allow_accept", "accept"],
  ["edit", "allow_edit", "edit"],
  ["respond", "allow_respond", "response"],
  ["ignore", "allow_ignore", "ignore"],
];

/**
 * Return null for any other question.
 * @type {(interrupt: Interrupt, finished?: Record<string, Record<number, Action>>) => Approval | null}
 */
export function approvalOf({ id, value, response_schema: schema }, finished) {
  const approval = batch(value) ?? single(value, schema) ?? inbox(value);
  approval?.calls.forEach((call, index) => {
    call.ran = finished?.[id]?.[index];
  });
  /** @param {Call} call */
  const isUsable = (call) => typeof call.name === "string" && call.allowed.length > 0;
  return approval?.calls.length && approval.calls.every(isUsable) ? approval : null;
}

/**
 * `HumanInTheLoopMiddleware`, which asks about all calls of a reply at once.
 * @type {(value: any) => Approval | null}
 */
function batch(value) {
  /** @type {Record<string, any[]>} */
  const { action_requests: requests, review_configs: configs } = value ?? {};
  if (!Array.isArray(requests) || !Array.isArray(configs)) return null;
  const calls = requests.map((request, index) => {
    const config = [configs[index], ...configs].find((each) => each?.action_name === request?.name);
    const allowed = KINDS.filter((kind) => config?.allowed_decisions?.includes?.(kind));
    return { ...callOf(request), allowed, schema: config?.args_schema };
  });
  return {
    calls,
    answer: (all) => ({ decisions: all.map((each, index) => decisionOf(each, calls[index])) }),
  };
}

/**
 * The same with `interrupt_mode="per_call"`. Its schema has a variant for each decision.
 * @type {(value: any, root: Schema | undefined) => Approval | null}
 */
function single(value, root) {
  if (value?.type !== "tool_approval" || !root) return null;
  /** @type {(schema: Schema | undefined, key: string) => Schema} */
  const part = (schema, key) => resolved(schema?.properties?.[key], root);
  /** @param {Kind} kind */
  const variant = (kind) =>
    [root, ...variantsOf(root, root)].find((each) => choicesOf(part(each, "type"))?.includes(kind));
  const schema = part(part(variant("edit"), "edited_action"), "args");
  const call = {
    ...callOf(value),
    id: value.tool_call_id,
    allowed: KINDS.filter(variant),
    schema,
    root,
  };
  return { calls: [call], answer: ([decision]) => decisionOf(decision, call) };
}

/**
 * Agent Inbox's `HumanInterrupt`, alone or in a list. The answer is always a list.
 * @type {(value: any) => Approval | null}
 */
function inbox(value) {
  const requests = [value].flat();
  if (!requests.every((each) => isObject(each?.action_request) && isObject(each.config)))
    return null;
  const calls = requests.map(({ action_request: { action, args }, config, description }) => ({
    ...callOf({ name: action, args, description }),
    allowed: INBOX_KINDS.filter(([, flag]) => config[flag]).map(([kind]) => kind),
  }));
  return {
    calls,
    answer: (all) =>
      all.map(({ kind, given = null }, index) => ({
        type: INBOX_KINDS.find(([each]) => each === kind)?.[2],
        args: kind === "edit" ? { action: calls[index].name, args: given } : given,
      })),
  };
}

/**
 * The middleware's own description ends with the name and the arguments, which a card shows anyway.
 * @type {(request: any) => Omit<Call, "allowed">}
 */
function callOf(request) {
  const { name, args = {}, description } = request ?? {};
  const text = typeof description === "string" ? description : "";
  const own = text.replace(/\n\nTool: (\S+)\nArgs: \{.*\}$/, "");
  return { name, args, description: own === "Tool execution requires approval" ? "" : own };
}

/** @type {(decision: Decision, call: {name: string}) => object} */
const decisionOf = ({ kind, given }, { name }) =>
  kind === "edit"
    ? { type: kind, edited_action: { name, args: given } }
    : { type: kind, message: given };
