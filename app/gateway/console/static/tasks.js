// The tasks of a step: what each was given, and what has become of it.

import { get, path } from "./api.js";
import { attempt } from "./dialogs.js";
import { arrange, button, h, memo, show } from "./dom.js";
import { number } from "./format.js";
import { jsonView } from "./json-view.js";
import { link } from "./router.js";
import { listen } from "./thread.js";

const TASKS_AT_ONCE = 50;
const PREVIEW_LENGTH = 200;
const OUTCOMES = {
  pending: "Not run",
  running: "Running",
  done: "Done",
  waiting: "Waiting",
  failed: "Failed",
  cancelled: "Cancelled",
};

const needsAttention = (task) => task.status === "failed" || task.status === "waiting";

export const nodeName = (node) => (node === "__start__" ? "Start" : node);
export const taskName = ({ name, index }) => nodeName(name) + (index === null ? "" : ` #${index}`);
export const innerTasks = (task) => task.subgraphs.flatMap((subgraph) => subgraph.tasks);

/** Name each once, as in “plan, work ×5”. */
export const counted = (names) =>
  [...Map.groupBy(names, nodeName)]
    .map(([name, all]) => (all.length > 1 ? `${name} ×${number(all.length)}` : name))
    .join(", ");

/** Follow each failed task into its subgraphs, down to the task that raised the error. */
export const failuresOf = (tasks) =>
  tasks
    .filter((task) => task.status === "failed")
    .flatMap((task) => {
      const inner = failuresOf(innerTasks(task)).map(({ nodes, title, error }) => ({
        nodes: [task.name, ...nodes],
        title: `${taskName(task)} › ${title}`,
        error,
      }));
      return inner.length
        ? inner
        : { nodes: [task.name], title: taskName(task), error: task.error };
    });

/** Call `refresh` when the thread has changed, and during a run each second: steps send no event. */
export function onProgress(thread, refresh, signal) {
  const timer = setInterval(() => thread.isBusy && !document.hidden && refresh(), 1000);
  signal.addEventListener("abort", () => clearInterval(timer));
  listen(thread, "facts", refresh, signal);
}

/** Return a list, and a function that fills it. A task that has not changed stays as it was left. */
export function taskList(thread, ns, checkpointId = null) {
  const element = h("div", { class: "tasks", role: "group", "aria-label": "Tasks" });
  const [others, cancelled] = [h("div"), h("div")];
  const title = h("h3", {}, "Tasks from here");
  const apart = h("h4", {}, "Cancelled before they finished");
  const remembered = memo();
  const url =
    path`api/console/threads/${thread.id}/tasks?ns=${ns}` +
    (checkpointId ? path`&checkpoint_id=${checkpointId}` : "");
  let limit = TASKS_AT_ONCE;

  function fill(all, isRunning) {
    const tasks = all.map((task) =>
      isRunning && task.status !== "done" ? { ...task, status: "running" } : task,
    );
    const shown = tasks.filter((task, index) => index < limit || needsAttention(task));
    const rows = (isCancelled) =>
      shown
        .filter((task) => (task.status === "cancelled") === isCancelled)
        .map((task) => remembered(task.id, task, () => taskView(thread, url, task)));
    const showMore = () => {
      limit += 4 * TASKS_AT_ONCE;
      fill(all, isRunning);
      others.querySelectorAll(":scope > * > summary")[shown.length - 1]?.focus();
    };
    const left = tasks.length - shown.length;
    arrange(others, rows(false));
    arrange(cancelled, rows(true));
    const parts = [
      checkpointId && tasks.length > 0 && title,
      others,
      ...(cancelled.hasChildNodes() ? [apart, cancelled] : []),
      left > 0 && button(`${number(left)} more`, showMore, { class: "plain" }),
    ];
    arrange(element, parts.filter(Boolean));
  }
  return { element, url, fill };
}

function taskView(thread, url, task) {
  const body = h("div", { tabindex: -1 });
  const given = "input" in task ? JSON.stringify(task.input).slice(0, PREVIEW_LENGTH) : "";
  const details = h(
    "details",
    { class: `task ${task.status}`, open: needsAttention(task) },
    h(
      "summary",
      {},
      h("strong", {}, taskName(task)),
      h("span", { class: "preview" }, given),
      h("span", { class: "outcome" }, OUTCOMES[task.status]),
    ),
    body,
  );
  const loadWhole = attempt(async () => {
    const [whole] = await get(url + path`&task_id=${task.id}`);
    show(body, contents(thread, whole, null)).focus();
  });
  const build = () => body.hasChildNodes() || show(body, contents(thread, task, loadWhole));
  details.addEventListener("toggle", build);
  if (details.open) build();
  return details;
}

function contents(thread, task, loadWhole) {
  const part = (title, ...children) => [h("h4", {}, title), children];
  const hasFailedInside = failuresOf(innerTasks(task)).length > 0;
  const subgraph = ({ ns, tasks }) => {
    const inner = taskList(thread, ns);
    inner.fill(tasks, task.status === "running");
    const href = link(thread.id, "history", null, ns);
    return [h("a", { href }, `Open the subgraph of ${taskName(task)}`), inner.element];
  };
  return [
    task.error &&
      !hasFailedInside &&
      part(task.status === "failed" ? "Error" : "An earlier error", error(task)),
    task.status === "waiting" && part("Interrupts", jsonView(task.interrupts, 3)),
    "input" in task && part("Input", jsonView(task.input, 2)),
    !("input" in task) &&
      task.index === null &&
      task.is_whole &&
      !task.subgraphs.length &&
      h("p", { class: "faint" }, "Its input is the state at this step."),
    "result" in task && part("Result", jsonView(task.result, 2)),
    !task.is_whole && button("Show the long input or result", loadWhole),
    task.subgraphs.map(subgraph),
  ];
}

const error = (task) => [
  h("pre", { class: "error" }, task.error),
  task.traceback && h("pre", { class: "traceback" }, task.traceback),
  task.hides_traceback &&
    h("small", {}, "This server does not show tracebacks (server.show_tracebacks)."),
];
