// Editing the state at a checkpoint. The edit is a new checkpoint, and the old one stays.

import { get, path, post } from "./api.js";
import { changeList, pathName } from "./changes.js";
import { attempt, report } from "./dialogs.js";
import { button, field, h, show } from "./dom.js";
import { pretty } from "./format.js";
import { go, link } from "./router.js";
import { INPUTS, inputName, partsOf, patchOf } from "./state-parts.js";
import { counted, nodeName, taskName } from "./tasks.js";

const MAX_NAMED_TASKS = 8;

export async function editState(thread, id, step) {
  const url = path`api/console/threads/${thread.id}/state`;
  const read = () => get(url + path`?checkpoint_id=${id}`);
  let opened = await read();
  const parts = partsOf(opened);
  const draft = draftOf(`deerflow edit of ${thread.id} at ${id}`);
  /** The edit that has been reviewed, until anything in the form changes. */
  let reviewed = null;

  const text = h("textarea", { class: "code", rows: 16, spellcheck: "false", autofocus: true });
  const part = h(
    "select",
    {},
    parts.map(({ label }) => h("option", { value: label }, label)),
  );
  const node = h(
    "select",
    {},
    h("option", { value: "" }, "What was to run next"),
    opened.nodes.map((name) =>
      h(
        "option",
        { value: name },
        name === "__end__" ? "Nothing" : `What follows ${nodeName(name)}`,
      ),
    ),
  );
  const branches = h(
    "p",
    { class: "caution" },
    "This is not the latest checkpoint, so the edit starts a new branch.",
  );
  const review = h("section", { class: "review", "aria-label": "Review", tabindex: -1 });
  const problem = h("p", { class: "problem", role: "alert" });
  const discard = button("Discard changes", discardChanges, { class: "plain" });
  const check = h("button", { class: "primary" }, "Review");
  const save = button(
    "Save",
    guarded(() => store(false)),
  );
  const saveAndRun = button(
    "Save and run",
    guarded(() => store(true)),
    { class: "primary" },
  );

  const chosenPart = () => parts[part.selectedIndex];

  function showPart() {
    text.value = draft.texts.get(part.value) ?? pretty(chosenPart().value);
  }

  /** Bring the form in line with the draft, and with the `outcome` of a review if there is one. */
  function update(outcome = null) {
    if (!outcome) reviewed = null;
    for (const option of part.options)
      option.textContent = option.value + (draft.texts.has(option.value) ? " (edited)" : "");
    show(review, outcome && reviewOf(outcome, opened.sends, !node.value));
    show(problem);
    branches.hidden = opened.is_latest;
    discard.hidden = !draft.texts.size;
    check.hidden = Boolean(outcome);
    save.hidden = !outcome;
    saveAndRun.hidden = !outcome?.next.length;
  }

  function remember() {
    if (text.value === pretty(chosenPart().value)) draft.texts.delete(part.value);
    else draft.texts.set(part.value, text.value);
    update();
    if (!draft.keep({ part: part.value, node: node.value }))
      show(problem, "This text is too long for the browser to keep. Save it before you leave.");
  }

  function discardChanges() {
    draft.forget();
    showPart();
    update();
    text.focus();
  }

  /** Show what goes wrong in the form. After a conflict, the next try is on the thread as it is. */
  function guarded(action) {
    return attempt(async () => {
      try {
        await action();
      } catch (error) {
        if (error.status === 409) opened = await read().catch(() => opened);
        update();
        show(problem, error.message);
        text.focus();
      }
    });
  }

  const tryOut = guarded(async () => {
    const current = () => ({
      checkpoint_id: id,
      version: opened.version,
      patch: patchOf(parts, draft.texts),
      as_node: node.value || null,
    });
    const edit = current();
    const outcome = await post(url, { ...edit, dry_run: true });
    if (JSON.stringify(edit) !== JSON.stringify(current())) return; // more has been typed
    reviewed = edit;
    update(outcome);
    review.focus();
  });

  async function store(andRun) {
    const saved = await thread.patch(reviewed);
    draft.forget();
    dialog.close();
    go(link(thread.id, "history", andRun ? null : saved.checkpoint_id));
    if (andRun) await thread.run().catch(report);
  }

  const onsubmit = (event) => {
    event.preventDefault();
    tryOut();
  };
  const onkeydown = (event) =>
    event.key === "Enter" && (event.ctrlKey || event.metaKey) && tryOut();
  const title = `Edit the state at step ${step}`;
  const dialog = h(
    "dialog",
    { class: "editor", "aria-label": title },
    h(
      "form",
      { onsubmit, onkeydown },
      h("h2", {}, title),
      branches,
      parts.length > 1 && field("Part", part),
      field("Values", text, "Only what you change is written, and it passes no reducer."),
      field("Then run", node),
      review,
      problem,
      h(
        "footer",
        {},
        discard,
        button("Close", () => dialog.close()),
        check,
        save,
        saveAndRun,
      ),
    ),
  );
  text.addEventListener("input", remember);
  node.addEventListener("change", remember);
  part.addEventListener("change", () => {
    showPart();
    remember();
  });
  dialog.addEventListener("close", () => dialog.remove());

  const first =
    parts.find(({ label }) => label === draft.part) ??
    parts.findLast((each) => each.path === "/messages");
  part.value = (first ?? parts[0]).label;
  node.value = opened.nodes.includes(draft.node) ? draft.node : "";
  showPart();
  update();
  document.body.append(dialog);
  dialog.showModal();
}

/** What has been typed and not saved. It lasts as long as the tab. */
function draftOf(key) {
  const stored = JSON.parse(sessionStorage.getItem(key)) ?? {};
  const texts = new Map(stored.texts);
  return {
    ...stored,
    texts,
    keep(choices) {
      try {
        sessionStorage.setItem(key, JSON.stringify({ ...choices, texts: [...texts] }));
        return true;
      } catch {
        return false;
      }
    },
    forget() {
      texts.clear();
      sessionStorage.removeItem(key);
    },
  };
}

const named = (tasks) =>
  tasks.length > MAX_NAMED_TASKS
    ? counted(tasks.map((task) => task.name))
    : tasks.map(taskName).join(", ");

function reviewOf(outcome, sends, goesOn) {
  const { changes, next, kept } = outcome;
  const nameOf = ([key, ...rest]) =>
    pathName(key === INPUTS ? [inputName(sends, rest[0]), ...rest.slice(1)] : [key, ...rest]);
  const keys = new Set(changes.map((change) => change.path[0]));
  const touched = [...new Set(kept.flatMap((task) => task.keys))].filter((key) => keys.has(key));
  const subgraphs = next.filter((task) => task.is_subgraph);
  const note = (words, kind = "faint") => h("p", { class: kind }, words);
  return [
    h("h3", {}, next.length ? `Runs next: ${named(next)}` : "Nothing runs next"),
    kept.length > 0 && note(`Finished, and not run again: ${named(kept)}.`),
    touched.length > 0 &&
      note(
        `Their results are written over your edit of ${touched.join(", ")}, or merged into it.`,
        "caution",
      ),
    subgraphs.length > 0 && note(`A subgraph starts from its beginning: ${named(subgraphs)}.`),
    goesOn &&
      !keys.has(INPUTS) &&
      next.some((task) => task.index !== null) &&
      note(
        "A task made by Send reads its own input, not the state. Choose that input under Part to change it.",
        "caution",
      ),
    h("h3", {}, "Changes"),
    changeList(outcome, nameOf),
  ];
}
