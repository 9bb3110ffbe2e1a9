// What differs between two states, as the server has compared them.

import { h } from "./dom.js";
import { jsonView } from "./json-view.js";

export const pathName = (steps) =>
  steps
    .map((step, index) => (typeof step === "number" ? `[${step}]` : index ? `.${step}` : step))
    .join("");

export const changeList = ({ changes, truncated }, nameOf = pathName) => [
  changes.length
    ? h(
        "ul",
        { class: "changes" },
        changes.map(({ change: kind, path, value }) =>
          h(
            "li",
            { class: kind },
            h(
              "span",
              { class: "sign", role: "img", "aria-label": kind },
              kind === "added" ? "+" : "−",
            ),
            h("code", {}, nameOf(path)),
            jsonView(value, 0),
          ),
        ),
      )
    : h("p", { class: "faint" }, "The state is the same."),
  truncated && h("p", { class: "faint" }, `These are the first ${changes.length} changes.`),
];
