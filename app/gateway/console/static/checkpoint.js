// One checkpoint: its tasks, how it differs from its parent, its state, and going on from it.

import { get, path } from "./api.js";
import { changeList } from "./changes.js";
import { attempt, report } from "./dialogs.js";
import { button, h, show } from "./dom.js";
import { moment } from "./format.js";
import { jsonView } from "./json-view.js";
import { go, link } from "./router.js";
import { editState } from "./state-editor.js";
import { counted, onProgress, taskList } from "./tasks.js";
import { serial } from "./timing.js";

/** A task that has failed after its writes, as in its edge, runs again only with its whole step. */
function canGoOn(tasks) {
  const left = tasks.filter((task) => task.status !== "done");
  return left.length > 0 && !left.some((task) => task.has_output);
}

export async function checkpointView(thread, { ns, id, isLatest }, signal) {
  const url = path`api/console/threads/${thread.id}/checkpoints`;
  const list = taskList(thread, ns, id);
  const next = h("span");
  const edit = button(
    "Edit state",
    attempt(() => editState(thread, id, state.metadata.step)),
    { symbol: "edit" },
  );
  const run = button("Run from here", attempt(runFromHere), { symbol: "play", class: "primary" });

  /** A run that names no checkpoint goes on with the latest's step, and repeats no finished task. */
  async function runFromHere() {
    const [[latest], tasks] = await Promise.all([get(`${url}?limit=1`), get(list.url)]);
    await thread.run(
      latest.checkpoint_id === id && canGoOn(tasks) ? {} : { checkpoint: { checkpoint_id: id } },
    );
    go(link(thread.id));
  }

  const loadTasks = serial(async () => {
    const tasks = await get(list.url, signal);
    const toRun = isLatest() ? tasks.filter((task) => task.status !== "done") : tasks;
    list.fill(tasks, thread.isBusy && isLatest());
    show(next, toRun.length ? `next: ${counted(toRun.map((t) => t.name))}` : "nothing runs next");
    edit.disabled = !thread.isWritable || !thread.assistant;
    run.disabled = edit.disabled || !tasks.length;
    if (!tasks.length) run.title = "Nothing is left to run at this checkpoint";
    else
      run.title =
        isLatest() && canGoOn(tasks)
          ? "Finished tasks do not run again"
          : "The run makes a new branch";
  });
  onProgress(thread, () => loadTasks().catch(report), signal);

  const [state, changes] = await Promise.all([
    get(url + path`/${id}?ns=${ns}`, signal),
    get(url + path`/${id}/changes?ns=${ns}`, signal).then(changeList, (error) =>
      h("p", { class: "problem" }, error.message),
    ),
    loadTasks(),
  ]);
  return [
    h(
      "header",
      {},
      h(
        "div",
        { class: "names" },
        h("h2", {}, `Step ${state.metadata.step}`),
        h(
          "p",
          { class: "facts" },
          h("span", {}, moment(state.created_at)),
          !thread.facts.degraded && !state.problem && next,
        ),
      ),
      !ns && h("div", { class: "actions" }, edit, run),
    ),
    list.element,
    h("h3", {}, "Changes from its parent"),
    changes,
    h("h3", {}, "State"),
    h("div", { class: "box state" }, jsonView(state.values, 2)),
    state.problem && unmerged(state),
    h("h3", {}, "Metadata"),
    h("div", { class: "box" }, jsonView({ checkpoint_id: id, ...state.metadata })),
  ];
}

const unmerged = (state) =>
  h(
    "section",
    { class: "card warning" },
    h("h3", {}, "Keys that cannot be rebuilt"),
    h("p", {}, state.problem),
    h("p", {}, "Each is shown as it is stored: its last whole value, and the writes since."),
    jsonView(state.unmerged, 3),
  );
