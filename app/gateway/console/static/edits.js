// The edits of tool calls whose results have no notice of them.
// @ts-check

import { get, path } from "./api.js";
import { serial } from "./timing.js";

/** @import { Thread } from "./thread.js" */
/** @import { Row } from "./transcript.js" */

/**
 * Return a function that adds its edit to a result of one of a reply's calls, if it had one.
 * @type {(thread: Thread, signal: AbortSignal, redraw: () => void) => (reply: Row, result: Row) => Row}
 */
export function callEdits(thread, signal, redraw) {
  /** @type {{message_id: string, call_id: string}[]} */
  let edits = [];
  const seen = new Set();
  const load = serial(async () => {
    try {
      edits = await get(path`api/console/threads/${thread.id}/edits`, signal);
      if (edits.length) redraw();
    } catch {
      // The conversation itself tells of a thread that cannot be read.
    }
  });
  return (reply, result) => {
    if (result.review) return result;
    if (!(thread.isBusy || seen.has(result.id))) {
      seen.add(result.id);
      load();
    }
    const edit = edits.find(
      (each) =>
        each.call_id === result.tool_call_id && [reply.id, result.id].includes(each.message_id),
    );
    return edit ? { ...result, review: { ...edit, decision: "edit" } } : result;
  };
}
