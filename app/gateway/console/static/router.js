// What the address says: a thread, a view of it, a subgraph and a checkpoint.

import { path, root } from "./api.js";

const base = new URL("console", root).pathname;

export function place() {
  const [, id] = location.pathname.slice(base.length).match(/^\/threads\/([^/]+)/) ?? [];
  const query = new URLSearchParams(location.search);
  return {
    id: id && decodeURIComponent(id),
    view: query.get("view") ?? "conversation",
    checkpoint: query.get("checkpoint"),
    subgraph: query.get("subgraph") ?? "",
  };
}

export function link(id, view = "conversation", checkpoint = null, subgraph = "") {
  const query = new URLSearchParams({
    ...(view !== "conversation" && { view }),
    ...(subgraph && { subgraph }),
    ...(checkpoint && { checkpoint }),
  });
  return base + (id ? path`/threads/${id}` : "") + (query.size ? `?${query}` : "");
}

export function go(url, { replace = false } = {}) {
  const isSame = url === location.pathname + location.search;
  history[replace || isSame ? "replaceState" : "pushState"](null, "", url);
  dispatchEvent(new PopStateEvent("popstate"));
}

/** Call `listener` whenever the place changes. */
export const onPlace = (listener, signal) => addEventListener("popstate", listener, { signal });

document.addEventListener("click", (event) => {
  const anchor = /** @type {Element} */ (event.target).closest("a[href]");
  const href = anchor?.getAttribute("href");
  if (
    href?.startsWith(base) &&
    !(event.ctrlKey || event.metaKey || event.shiftKey || event.altKey)
  ) {
    event.preventDefault();
    go(href);
  }
});
