// Going into a subgraph, and out of it again. The address names it, as in `outer|inner`.

import { h, show } from "./dom.js";
import { onPlace, place } from "./router.js";

/** Show what `make` returns for the subgraph in the address, and make it again for another. */
export function perSubgraph(signal, make) {
  const view = h("div", { class: "per-subgraph" });
  let shown = null;
  function open() {
    const { subgraph } = place();
    if (signal.aborted || shown?.subgraph === subgraph) return;
    const hadFocus = view.contains(document.activeElement);
    shown?.life.abort();
    shown = { subgraph, life: new AbortController() };
    show(view, make(subgraph, AbortSignal.any([signal, shown.life.signal])));
    if (hadFocus) view.closest("main").focus(); // the link that led here is gone
  }
  onPlace(open, signal);
  open();
  return view;
}

/** In a namespace, a node is followed by its task's id, and a number counts that task's calls. */
export function breadcrumbs(subgraph, linkTo) {
  if (!subgraph) return null;
  const parts = subgraph.split(/\|(?!\d+(?:\||$))/);
  const names = ["Root graph", ...parts.map((part) => part.split(":")[0])];
  return h(
    "nav",
    { class: "breadcrumbs", "aria-label": "Subgraph" },
    names.map((name, depth) =>
      depth < parts.length
        ? h("a", { href: linkTo(parts.slice(0, depth).join("|")) }, name)
        : h("span", { "aria-current": "location" }, name),
    ),
  );
}
