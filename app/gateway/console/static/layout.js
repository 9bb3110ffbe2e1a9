// Laying a directed graph out in rows, from top to bottom.

export const NODE_HEIGHT = 38;
const ROW_HEIGHT = 88;
const GAP = 44;
const SWEEPS = 4;

/**
 * Give each node `x` and `y`, its centre; it must have an `id` and a `width`. Give each edge the
 * `points` that it passes from top to bottom, and `isBack` if it points up. Returns the size.
 */
export function layOut(nodes, edges) {
  const byId = new Map(
    nodes.map((node) => [node.id, Object.assign(node, { row: 0, above: [], below: [] })]),
  );
  const links = edges.filter((edge) => edge.source !== edge.target);
  const ends = (edge) =>
    (edge.isBack ? [edge.target, edge.source] : [edge.source, edge.target]).map((id) =>
      byId.get(id),
    );
  for (const node of sortAndBreakCycles(byId, links)) {
    for (const [upper, lower] of links.map(ends))
      if (upper === node) lower.row = Math.max(lower.row, node.row + 1);
  }
  const others = nodes.filter((node) => node.id !== "__end__");
  if (byId.has("__end__"))
    byId.get("__end__").row = Math.max(...others.map((node) => node.row)) + 1;

  const rows = [];
  const put = (node) => (rows[node.row] ??= []).push(node);
  nodes.forEach(put);
  for (const edge of links) edge.points = chain(...ends(edge), put);
  return position(rows.filter(Boolean));
}

/** Return the nodes in an order in which every edge that is not `isBack` leads onward. */
function sortAndBreakCycles(byId, edges) {
  const states = new Map();
  const order = [];
  const visit = (id) => {
    if (states.has(id)) return;
    states.set(id, "open");
    for (const edge of edges.filter(({ source }) => source === id)) {
      edge.isBack = states.get(edge.target) === "open";
      visit(edge.target);
    }
    states.set(id, "done");
    order.unshift(byId.get(id));
  };
  [...byId.keys()].forEach(visit);
  return order;
}

/** An edge gets a place of its own in each row that it crosses, so that it runs through no node. */
function chain(upper, lower, put) {
  const points = [upper];
  for (let row = upper.row + 1; row <= lower.row; row++) {
    const point = row === lower.row ? lower : { row, width: 0, above: [], below: [] };
    if (point !== lower) put(point);
    point.above.push(points.at(-1));
    points.at(-1).below.push(point);
    points.push(point);
  }
  return points;
}

/** Move each node towards the middle of its neighbours, row by row, down and up again. */
function position(rows) {
  const mean = (numbers) => numbers.reduce((sum, each) => sum + each, 0) / numbers.length;
  const all = rows.flat();
  for (let sweep = 0; sweep <= SWEEPS; sweep++) {
    for (const row of sweep % 2 ? rows.toReversed() : rows) {
      for (const node of row) {
        const neighbours = sweep % 2 ? node.below : node.above;
        node.wish = neighbours.length ? mean(neighbours.map(({ x }) => x)) : (node.x ?? 0);
      }
      row.sort((a, b) => a.wish - b.wish);
      row.forEach((node, index) => {
        const left = row[index - 1];
        node.x = left
          ? Math.max(node.wish, left.x + (left.width + node.width) / 2 + GAP)
          : node.wish;
      });
      const shift = mean(row.map((node) => node.wish - node.x));
      for (const node of row) node.x += shift;
    }
  }
  const left = Math.min(...all.map((node) => node.x - node.width / 2)) - GAP;
  for (const node of all) node.x -= left;
  rows.forEach((row, index) => row.forEach((node) => (node.y = NODE_HEIGHT + index * ROW_HEIGHT)));
  return {
    width: Math.max(...all.map((node) => node.x + node.width / 2)) + GAP,
    height: (rows.length - 1) * ROW_HEIGHT + 2 * NODE_HEIGHT,
  };
}
