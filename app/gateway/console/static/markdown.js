// Markdown. The server parses it into a tree of elements, and those are built here as nodes.

import { post } from "./api.js";
import { h, show } from "./dom.js";
import { serial, sleep } from "./timing.js";

/** The server's limits for one request. A longer text stays plain. */
const MAX_CHARACTERS = 50_000;
const MAX_TEXTS = 100;
const MAX_REMEMBERED = 500;
const MARKUP = /[*_`#>|[~<&\\]|^\s*([-+=]|\d+[.)])|^( {4}|\t)/m;

const trees = new Map();

const needsParsing = (text) => text.length <= MAX_CHARACTERS && MARKUP.test(text);
const parse = (texts) => post("api/console/markdown", { texts }).catch(() => []); // plain text will do

function build(element) {
  if (typeof element === "string") return element;
  const [tag, attributes, ...children] = element;
  const outward = tag === "a" && { target: "_blank", rel: "noopener noreferrer" };
  return h(tag, { ...attributes, ...outward }, children.map(build));
}

/** Parse these texts ahead, so that none is first shown plain. */
export async function prepare(texts) {
  const batches = [];
  for (const text of new Set(texts.filter((each) => needsParsing(each) && !trees.has(each)))) {
    const last = batches.at(-1);
    const fits = last?.length < MAX_TEXTS && last.join("").length + text.length <= MAX_CHARACTERS;
    if (fits) last.push(text);
    else batches.push([text]);
  }
  await Promise.all(
    batches.map(async (batch) =>
      (await parse(batch)).forEach((tree, index) => trees.set(batch[index], tree)),
    ),
  );
  for (const text of trees.keys()) if (trees.size > MAX_REMEMBERED) trees.delete(text);
}

/** A text that may still grow. What has come since it was last parsed is shown plain. */
export class Prose {
  element = h("div", { class: "prose", dir: "auto" });
  #text = null;
  #parsed = { text: "", tree: [] };

  set(text) {
    if (text === this.#text) return this.element;
    this.#text = text;
    if (trees.has(text)) this.#parsed = { text, tree: trees.get(text) };
    else if (needsParsing(text)) this.#catchUp();
    this.#draw();
    return this.element;
  }

  #catchUp = serial(async () => {
    const text = this.#text;
    if (text === this.#parsed.text || !needsParsing(text)) return;
    const [tree] = await parse([text]);
    if (tree && this.#parsed.text !== this.#text) this.#parsed = { text, tree };
    this.#draw();
    await sleep(200 + text.length / 20);
  });

  #draw() {
    const { text, tree } = this.#parsed;
    if (!text || !this.#text.startsWith(text))
      return show(this.element, h("p", { class: "verbatim" }, this.#text));
    show(this.element, tree.map(build));
    if (this.#text === text) return;
    let last = this.element;
    while (last.lastChild?.matches?.("p, ul, ol, li, pre, pre code, blockquote, h1, h2, h3"))
      last = last.lastChild;
    last.append(h("span", { class: "verbatim" }, this.#text.slice(text.trimEnd().length)));
  }
}
