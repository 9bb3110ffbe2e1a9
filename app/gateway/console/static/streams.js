// Server-sent events over fetch, since an EventSource cannot send credentials in a header.

import { request } from "./api.js";
import { sleep } from "./timing.js";

const MAX_PAUSE = 5000;

/**
 * Read a stream to its end, and come back to it if it breaks off. An `endless` one has no end.
 * A browser opens only six connections to a server, so a hidden tab gives its own back.
 * @param {string} url
 * @param {object} options
 * @param {AbortSignal} [options.signal]
 * @param {string} [options.after] The id of the event to start after.
 * @param {boolean} [options.endless]
 * @param {(name: string, data: any) => void} options.onEvent
 * @param {(state: "open" | "paused" | "broken") => void} [options.onState]
 */
export async function follow(url, { signal, after, endless, onEvent, onState = () => {} }) {
  for (let pause = 250; !signal?.aborted; ) {
    if (document.hidden) {
      onState("paused");
      await new Promise((resolve) =>
        document.addEventListener("visibilitychange", resolve, { once: true }),
      );
      continue;
    }
    const connection = new AbortController();
    const scope = { signal: connection.signal };
    document.addEventListener("visibilitychange", () => connection.abort(), scope);
    signal?.addEventListener("abort", () => connection.abort(), scope);
    try {
      const headers = { Accept: "text/event-stream", ...(after && { "Last-Event-ID": after }) };
      const response = await request("GET", url, { headers, ...scope });
      onState("open");
      pause = 250;
      for await (const event of eventsOf(response)) {
        if (!endless) after = event.id ?? after;
        onEvent(event.event, JSON.parse(event.data));
      }
      if (!endless) return;
    } catch (error) {
      if (connection.signal.aborted) continue;
      if (error.status >= 400 && error.status < 500 && error.status !== 429) throw error;
    } finally {
      connection.abort();
    }
    onState("broken");
    await sleep((pause = Math.min(2 * pause, MAX_PAUSE)));
  }
}

async function* eventsOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read; !(read = await reader.read()).done; ) {
    const frames = (rest + read.value).split(/\r?\n\r?\n/);
    rest = frames.pop();
    for (const frame of frames) {
      const fields = frame.split(/\r?\n/).map((line) => line.split(/: ?(.*)/s, 2));
      const event = Object.fromEntries(fields);
      if (event.data) yield event;
    }
  }
}
