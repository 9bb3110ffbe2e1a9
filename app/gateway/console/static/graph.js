// The nodes and edges of a thread's graph, with marks on those that run next or have failed.

import { get, path } from "./api.js";
import { arrange, empty, h, memo, show, svg } from "./dom.js";
import { layOut, NODE_HEIGHT } from "./layout.js";
import { link } from "./router.js";
import { breadcrumbs, perSubgraph } from "./subgraphs.js";
import { counted, failuresOf, innerTasks, onProgress } from "./tasks.js";
import { serial } from "./timing.js";
import { showFailure } from "./trouble.js";

const ENDS = new Map([
  ["__start__", "start"],
  ["__end__", "end"],
]);
const HALF = NODE_HEIGHT / 2;
const MAX_FAILURES = 3;

const ruler = new OffscreenCanvas(0, 0).getContext("2d");

export function graphView(thread, signal) {
  return perSubgraph(signal, (subgraph, life) => drawnGraph(thread, subgraph, life));
}

/** `subgraph` is the path of nodes down to the graph that is drawn, such as `outer|inner`. */
function drawnGraph(thread, subgraph, signal) {
  const view = h("div", { class: "scroll graph", tabindex: 0 });
  const names = subgraph ? subgraph.split("|") : [];
  const linkTo = (...nodes) => link(thread.id, "graph", null, nodes.join("|"));
  const trail = breadcrumbs(subgraph, linkTo);
  const remembered = memo();
  let drawing = null;

  function draw(tasks) {
    const left = tasks.filter((task) => task.status !== "done");
    const failures = thread.isBusy ? [] : failuresOf(tasks);
    const opened = (id) => drawing.subgraphs.includes(id) && linkTo(...names, id);
    const mark = (id) =>
      failures.some(({ nodes }) => nodes[0] === id)
        ? "failed"
        : left.some((task) => task.name === id) && "next";
    const next = counted(left.map((task) => task.name));
    const caption = h(
      "p",
      { class: "caption" },
      next ? `${thread.isBusy ? "Running" : "Next"}: ${next}` : "Nothing runs next.",
      h("span", { class: "faint" }, "A dashed edge is conditional."),
    );
    const cards = failures
      .slice(0, MAX_FAILURES)
      .map(({ title, error }) =>
        h(
          "div",
          { class: "card failure" },
          h("h3", {}, `${title} failed`),
          h("pre", {}, error),
          h("a", { href: link(thread.id, "history") }, "Show it in History"),
        ),
      );
    return h("div", {}, trail, caption, cards, picture(structuredClone(drawing), mark, opened));
  }

  const load = serial(async () => {
    if (!thread.assistant)
      return show(view, empty("No graph yet", "A thread gets its graph with its first run."));
    if (thread.facts.degraded) return show(view, empty("The graph cannot be drawn"));
    const url = path`api/console/threads/${thread.id}`;
    drawing ??= await get(url + path`/graph?subgraph=${subgraph}`, signal);
    const tasks = names.reduce(
      (outer, name) => outer.filter((task) => task.name === name).flatMap(innerTasks),
      await get(`${url}/tasks`, signal),
    );
    arrange(view, [remembered("", [tasks, thread.isBusy], () => draw(tasks))]);
  });
  const refresh = () => load().catch(showFailure(view, "The graph cannot be drawn"));
  onProgress(thread, refresh, signal);
  refresh();
  return view;
}

function picture({ nodes, edges }, mark, opened) {
  ruler.font = `500 14px ${getComputedStyle(document.body).fontFamily}`;
  for (const node of nodes) {
    node.label = ENDS.get(node.id) ?? String(node.id);
    node.mark = mark(node.id);
    node.href = opened(node.id);
    if (node.href) node.label += " ›";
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
      role: "group",
      "aria-label": `Edges: ${description}`,
    },
    svg("marker", arrow, svg("path", { d: "M0 0l8 4-8 4z" })),
    edges.map((edge) => line(edge, edges, nodes)),
    nodes.map((node) =>
      node.href
        ? svg("a", { href: node.href, "aria-label": `Open the subgraph ${node.id}` }, box(node))
        : box(node),
    ),
  );
}

const box = ({ id, label, x, y, width, mark }) =>
  svg(
    "g",
    {
      class: `node ${ENDS.has(id) ? "terminal" : ""} ${mark || ""}`,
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
