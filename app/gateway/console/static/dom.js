// Building elements. A string always becomes a text node: nothing here parses HTML.

const ICONS = {
  plus: "M12 5v14M5 12h14",
  menu: "M4 7h16M4 12h16M4 17h16",
  close: "M6 6l12 12M18 6L6 18",
  edit: "M4 20l1-4L16 5l3 3L8 19zM14 7l3 3",
  download: "M12 4v11M7 11l5 5 5-5M5 20h14",
  trash: "M5 7h14M10 7V4h4v3M7 7l1 13h8l1-13",
  send: "M12 19V5M6 11l6-6 6 6",
  stop: "M7 7h10v10H7z",
  retry: "M5 12a7 7 0 1 0 2.2-5.1L4.5 9.5M4 5v5h5",
  play: "M8 5v14l11-7z",
  theme: "M20 14A8 8 0 1 1 10 4a6.5 6.5 0 0 0 10 10z",
  leave: "M10 5H5v14h5M14 8l4 4-4 4M18 12H9",
};

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value != null && value !== false)
      element.setAttribute(name, value === true ? "" : value);
  }
  return show(element, children);
}

export const h = (tag, attributes = {}, ...children) =>
  fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

/** Replace the children of `element`. Arrays are flattened, and what is empty is left out. */
export function show(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter(Boolean));
  return element;
}

/** Like `show`, without moving what is in place already, and so without taking its focus. */
export function arrange(element, children) {
  const wanted = new Set(children);
  for (const child of [...element.children]) if (!wanted.has(child)) child.remove();
  children.forEach((child, index) => {
    if (element.children[index] !== child)
      element.insertBefore(child, element.children[index] ?? null);
  });
}

/** Return a function that makes an element again only when `data` has changed. */
export function memo() {
  const made = new Map();
  return (key, data, make) => {
    const signature = JSON.stringify(data);
    if (made.get(key)?.signature !== signature) made.set(key, { signature, element: make() });
    return made.get(key).element;
  };
}

export const icon = (name) =>
  svg(
    "svg",
    { class: "icon", viewBox: "0 0 24 24", "aria-hidden": "true" },
    svg("path", { d: ICONS[name] }),
  );

/** @type {(label: string, onclick: Function, attributes?: Record<string, any>) => HTMLButtonElement} */
export const button = (label, onclick, { symbol, ...attributes } = {}) =>
  h("button", { type: "button", onclick, ...attributes }, symbol && icon(symbol), label);

export const iconButton = (symbol, label, onclick, kind = "") =>
  button("", onclick, { symbol, class: `plain square ${kind}`, title: label, "aria-label": label });

export const field = (label, control, hint) =>
  h(
    "div",
    { class: "field" },
    h("label", {}, h("span", {}, label), control),
    hint && h("small", {}, hint),
  );

export const empty = (title, text) =>
  h("div", { class: "empty" }, h("h2", {}, title), text && h("p", {}, text));

/** Let the arrow keys, Home and End move among the links of `list`. */
export function withArrowKeys(list) {
  list.addEventListener("keydown", (event) => {
    const links = [...list.querySelectorAll("a")];
    const at = links.indexOf(document.activeElement);
    const to = { ArrowDown: at + 1, ArrowUp: at - 1, Home: 0, End: links.length - 1 }[event.key];
    if (links[to]) {
      event.preventDefault();
      links[to].focus();
    }
  });
  return list;
}

/** Call `send` on Enter, unless it is with Shift or picks a character in an input method. */
export const onEnter = (send) => (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) {
    event.preventDefault();
    send();
  }
};
