// The lines beside a list of checkpoints, newest first, that join each to its parent.

import { svg } from "./dom.js";

const HEIGHT = 44;
const GAP = 14;
const MAX_LANES = 8;

const x = (lane) => GAP * (Math.min(lane, MAX_LANES - 1) + 1);

/** Return a drawing for each step. A lane holds the id of the parent that it leads down to. */
export function lanesOf(steps) {
  const lanes = [];
  const rows = steps.map(({ checkpoint_id: id, parent_id: parent }) => {
    const above = [...lanes];
    const own = [lanes.indexOf(id), lanes.indexOf(null), lanes.length].find((lane) => lane >= 0);
    above.forEach((awaited, lane) => awaited === id && (lanes[lane] = null));
    lanes[own] = parent;
    return { id, parent, above, own };
  });
  return rows.map((row) => drawing(row, x(lanes.length)));
}

function drawing({ id, parent, above, own }, width) {
  const middle = HEIGHT / 2;
  const line = (lane, d) => svg("path", { d, class: lane ? "side" : "trunk" });
  return svg(
    "svg",
    { class: "lanes", width, height: HEIGHT, "aria-hidden": "true", "data-lane": own },
    above.map(
      (awaited, lane) =>
        awaited &&
        line(
          lane,
          awaited === id
            ? `M${x(lane)} 0Q${x(lane)} ${middle} ${x(own)} ${middle}`
            : `M${x(lane)} 0V${HEIGHT}`,
        ),
    ),
    parent && line(own, `M${x(own)} ${middle}V${HEIGHT}`),
    svg("circle", { cx: x(own), cy: middle, r: 4, class: own ? "side" : "trunk" }),
  );
}
