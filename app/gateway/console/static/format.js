// Numbers, times and JSON, for people.

const UNITS = ["B", "kB", "MB", "GB", "TB"];
const STATUSES = { idle: "Idle", busy: "Running", interrupted: "Waiting", error: "Failed" };

export const number = (value) => value.toLocaleString("en");
export const statusName = (status) => STATUSES[status] ?? status;
export const shortId = (id) => (/^[\da-f]{8}-[\da-f-]{27}$/.test(id) ? id.slice(0, 8) : id);
export const titleOf = (thread) => thread.title || `Thread ${shortId(thread.thread_id)}`;
export const pretty = (value) => JSON.stringify(value, null, 2);
export const moment = (time) =>
  new Date(time).toLocaleString([], { dateStyle: "medium", timeStyle: "medium" });

export function bytes(size) {
  const rounded = Number(size.toPrecision(3));
  const power = Math.min(Math.floor(Math.log10(rounded || 1) / 3), UNITS.length - 1);
  return `${rounded / 1000 ** power} ${UNITS[power]}`;
}

export function ago(time) {
  const minutes = Math.floor((Date.now() - Date.parse(time)) / 60_000);
  if (minutes < 1) return "now";
  if (minutes < 60) return `${minutes} min`;
  if (minutes < 24 * 60) return `${Math.floor(minutes / 60)} h`;
  if (minutes < 7 * 24 * 60) return `${Math.floor(minutes / 24 / 60)} d`;
  return new Date(time).toLocaleDateString([], { dateStyle: "medium" });
}

/** Parse JSON, and keep the digits of an integer that is too long for a number. */
export const parse = (text) =>
  JSON.parse(text, (_, value, context) =>
    context && Number.isInteger(value) && !Number.isSafeInteger(value)
      ? JSON.rawJSON(context.source)
      : value,
  );

/** Parse what a person has typed. */
export function parseTyped(text) {
  try {
    return parse(text);
  } catch (error) {
    throw new Error(`This is not JSON: ${error.message}`);
  }
}

export const isObject = (value) =>
  typeof value === "object" && value !== null && !JSON.isRawJSON?.(value);

/** Return the text of a message's content, which is a string or a list of blocks. */
export const textOf = (content) =>
  Array.isArray(content)
    ? content
        .map((block) =>
          typeof block === "string" ? block : block?.type === "text" ? block.text : "",
        )
        .join("")
    : String(content ?? "");
