// What a thread takes on disk as it grows, beside what whole snapshots would take.

import { get, path } from "./api.js";
import { empty, h, show, svg } from "./dom.js";
import { bytes, number } from "./format.js";
import { listen } from "./thread.js";
import { serial } from "./timing.js";
import { showFailure } from "./trouble.js";

const SERIES = { snapshots: "As whole snapshots", stored: "Stored" };
const HEIGHT = 320;
const MARGIN = { top: 12, right: 16, bottom: 44, left: 60 };

export function storageView(thread, signal) {
  const view = h("div", { class: "scroll storage", tabindex: 0 });
  let measured = null;
  const load = serial(async () => {
    if (measured === thread.facts.bytes || (measured !== null && thread.isBusy)) return;
    measured = thread.facts.bytes;
    const growth = await get(path`api/console/threads/${thread.id}/storage`, signal);
    show(
      view,
      growth.points.length
        ? report(growth)
        : empty("Nothing is stored yet", "The first run leaves checkpoints to measure."),
    );
  });
  const refresh = () => load().catch(showFailure(view, "The storage cannot be measured"));
  listen(thread, "facts", refresh, signal);
  refresh();
  return view;
}

function report({ points, total }) {
  const last = points.at(-1);
  const tile = (name, value, kind) =>
    h("div", { class: kind }, h("dt", {}, name), h("dd", {}, value));
  return h(
    "div",
    { class: "column" },
    h(
      "dl",
      { class: "tiles" },
      tile(SERIES.stored, bytes(last.stored), "stored"),
      tile(SERIES.snapshots, bytes(last.snapshots), "snapshots"),
      tile("Smaller by", `${number(Number((last.snapshots / last.stored).toPrecision(2)))}×`),
      tile("Checkpoints", number(last.checkpoints)),
    ),
    figure(points),
    h(
      "p",
      { class: "faint" },
      "“Stored” is the checkpoints, their writes and each value once, compressed. “Whole snapshots” is the same data with every value ",
      `written out at every step. With its runs and events the thread takes ${bytes(total)}.`,
    ),
  );
}

/** Return round values from 0 to at least `limit`. */
function ticks(limit, count) {
  const power = 10 ** Math.floor(Math.log10(Math.max(1, limit / count)));
  const step = [1, 2, 5, 10].map((factor) => factor * power).find((size) => size * count >= limit);
  return Array.from({ length: Math.ceil(limit / step) + 1 }, (_, index) => index * step);
}

function figure(points) {
  const caption = h("figcaption", { "aria-live": "polite" });
  const plot = svg("svg", {
    height: HEIGHT,
    tabindex: 0,
    role: "img",
    "aria-label": "Bytes by step. The arrow keys move along it.",
  });
  const element = h("figure", { class: "box" }, caption, plot);
  const last = points.at(-1);
  const heights = ticks(Math.max(last.snapshots, last.stored), 5);
  const y = (size) =>
    MARGIN.top + (HEIGHT - MARGIN.top - MARGIN.bottom) * (1 - size / heights.at(-1));
  const x = (step) =>
    MARGIN.left + ((plot.clientWidth - MARGIN.left - MARGIN.right) * step) / last.checkpoints;
  const marks = svg("g");
  let at = points.length - 1;

  function point(index) {
    const chosen = points[(at = Math.max(0, Math.min(points.length - 1, index)))];
    const keys = Object.keys(SERIES);
    show(
      caption,
      h("strong", {}, `Up to checkpoint ${number(chosen.checkpoints)}`),
      keys.map((key) => h("span", { class: key }, `${SERIES[key]}: ${bytes(chosen[key])}`)),
    );
    show(
      marks,
      keys.map((key) =>
        svg("circle", { class: key, cx: x(chosen.checkpoints), cy: y(chosen[key]), r: 4.5 }),
      ),
    );
  }

  function draw() {
    const trace = (key) =>
      `M${x(0)} ${y(0)}${points.map((each) => `L${x(each.checkpoints)} ${y(each[key])}`).join("")}`;
    const steps = ticks(last.checkpoints, plot.clientWidth / 90).filter(
      (step) => step <= last.checkpoints,
    );
    show(
      plot,
      heights.map((size) => [
        svg("line", { x1: x(0), x2: x(last.checkpoints), y1: y(size), y2: y(size) }),
        svg("text", { x: MARGIN.left - 8, y: y(size) + 4, "text-anchor": "end" }, bytes(size)),
      ]),
      steps.map((step) =>
        svg("text", { x: x(step), y: y(0) + 20, "text-anchor": "middle" }, number(step)),
      ),
      svg(
        "text",
        { x: x(last.checkpoints / 2), y: HEIGHT - 4, "text-anchor": "middle" },
        "Checkpoints, one for each step",
      ),
      Object.keys(SERIES).map((key) => [
        svg("path", { class: `area ${key}`, d: `${trace(key)}V${y(0)}z` }),
        svg("path", { class: `trace ${key}`, d: trace(key) }),
      ]),
      marks,
    );
    point(at);
  }

  plot.addEventListener("pointermove", (event) => {
    const distances = points.map((each) =>
      Math.abs(x(each.checkpoints) + plot.getBoundingClientRect().left - event.clientX),
    );
    point(distances.indexOf(Math.min(...distances)));
  });
  plot.addEventListener("keydown", ({ key }) =>
    point({ ArrowLeft: at - 1, ArrowRight: at + 1, Home: 0, End: Infinity }[key] ?? at),
  );
  new ResizeObserver(() => element.isConnected && requestAnimationFrame(draw)).observe(element);
  return element;
}
