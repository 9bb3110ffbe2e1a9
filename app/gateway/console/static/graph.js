// The nodes and edges of a thread's assistant, with those that run next marked.

import { get, path } from "./api.js";
import { empty, h, show, svg } from "./dom.js";
import { layOut, NODE_HEIGHT } from "./layout.js";
import { listen } from "./thread.js";
import { serial } from "./timing.js";
import { showFailure } from "./trouble.js";

const ENDS = new Map([
  ["__start__", "start"],
  ["__end__", "end"],
]);
const HALF = NODE_HEIGHT / 2;

const ruler = new OffscreenCanvas(0, 0).getContext("2d");

export function graphView(thread, signal) {
  const view = h("div", { class: "scroll graph", tabindex: 0 });
  let drawing = null;
  const load = serial(async () => {
    if (!thread.assistant)
      return show(view, empty("No graph yet", "A thread gets its graph with its first run."));
    if (thread.facts.degraded) return show(view, empty("The graph cannot be drawn"));
    drawing ??= await get(path`assistants/${thread.assistant}/graph`, signal);
    const next = thread.isBusy
      ? (await get(path`threads/${thread.id}/state?select=next`, signal)).next
      : thread.facts.next;
    show(
      view,
      h(
        "p",
        { class: "caption" },
        next.length ? `Next: ${next.join(", ")}` : "Nothing runs next.",
        h("span", { class: "faint" }, "A dashed edge is conditional."),
      ),
      picture(structuredClone(drawing), next),
    );
  });
  const refresh = () => load().catch(showFailure(view, "The graph cannot be drawn"));
  const timer = setInterval(() => thread.isBusy && !document.hidden && refresh(), 1000); // steps send no event
  signal.addEventListener("abort", () => clearInterval(timer));
  listen(thread, "facts", refresh, signal);
  refresh();
  return view;
}

function picture({ nodes, edges }, next) {
  ruler.font = `500 14px ${getComputedStyle(document.body).fontFamily}`;
  for (const node of nodes) {
    node.label = ENDS.get(node.id) ?? String(node.id);
    node.width = Math.max(72, ruler.measureText(node.label).width + 36);
  }
  const { width, height } = layOut(nodes, edges);
  const description = edges.map((edge) => `${edge.source} to ${edge.target}`).join(", ");
  const arrow = {
    id: "arrow",
    viewBox: "0 0 8 8",
    refX: 7,
    refY: 4,
    markerWidth: 6,
    markerHeight: 6,
    orient: "auto-start-reverse",
  };
  return svg(
    "svg",
    {
      viewBox: `0 0 ${width} ${height}`,
      width,
      role: "img",
      "aria-label": `Edges: ${description}`,
    },
    svg("marker", arrow, svg("path", { d: "M0 0l8 4-8 4z" })),
    edges.map((edge) => line(edge, edges, nodes)),
    nodes.map((node) => box(node, next.includes(node.id))),
  );
}

const box = ({ id, label, x, y, width }, isNext) =>
  svg(
    "g",
    {
      class: `node ${ENDS.has(id) ? "terminal" : ""} ${isNext ? "next" : ""}`,
      transform: `translate(${x} ${y})`,
    },
    svg("rect", {
      x: -width / 2,
      y: -HALF,
      width,
      height: NODE_HEIGHT,
      rx: ENDS.has(id) ? HALF : 9,
    }),
    svg("text", {}, label),
  );

function line(edge, edges, nodes) {
  const { d, x, y } = edge.points
    ? curve(edge, edges)
    : loop(nodes.find(({ id }) => id === edge.source));
  return svg(
    "g",
    { class: edge.conditional ? "edge conditional" : "edge" },
    svg("path", { d, [edge.isBack ? "marker-start" : "marker-end"]: "url(#arrow)" }),
    edge.data != null && svg("text", { x, y }, String(edge.data)),
  );
}

function curve({ points, source, target, isBack }, edges) {
  const hasTwin = edges.some((other) => other.source === target && other.target === source);
  const aside = hasTwin ? (isBack ? 7 : -7) : 0;
  // An edge meets a node on the side from which it comes, so that arrowheads stay apart.
  const port = (at, other) =>
    at.x + aside + Math.max(-at.width / 4, Math.min(at.width / 4, (other.x - at.x) / 3));
  const parts = points.slice(1).map((lower, index) => {
    const upper = points[index];
    const [x1, y1, x2, y2] = [
      port(upper, lower),
      upper.y + HALF,
      port(lower, upper),
      lower.y - HALF,
    ];
    const y = (y1 + y2) / 2;
    return {
      d: `${index ? "L" : "M"}${x1} ${y1}C${x1} ${y} ${x2} ${y} ${x2} ${y2}`,
      x: (x1 + x2) / 2,
      y,
    };
  });
  const label = points.length > 2 ? points[points.length >> 1] : parts[0];
  return { x: label.x, y: label.y, d: parts.map(({ d }) => d).join("") };
}

const loop = ({ x, y, width }) => ({
  d: `M${x + width / 2} ${y - 9}c36 -18 36 36 0 18`,
  x: x + width / 2 + 30,
  y: y - 24,
});
