// The frame of the page, and which thread is in it.

import { credentials, root } from "./api.js";
import { attempt, report, toasts } from "./dialogs.js";
import { button, h, iconButton, show } from "./dom.js";
import { go, link, onPlace, place } from "./router.js";
import { signIn, signOut } from "./sign-in.js";
import { follow } from "./streams.js";
import { createThread, news, tell } from "./thread.js";
import { threadList } from "./thread-list.js";
import { startPage, threadPage } from "./thread-page.js";

const THEME = "deerflow theme";
const html = document.documentElement;
const main = h("main", { tabindex: -1 });
const offline = h("p", { class: "offline", role: "status" });
const sidebar = h("aside", { id: "sidebar" });
const menu = iconButton("menu", "Show threads", () => setDrawer(true), "narrow-only");
let open = null;

function switchTheme() {
  const preferred = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const chosen = (html.dataset.theme || preferred) === "dark" ? "light" : "dark";
  localStorage.setItem(THEME, (html.dataset.theme = chosen === preferred ? "" : chosen));
}

/** On a narrow screen the list is a drawer over the thread. */
function setDrawer(isOpen) {
  const wasOpen = sidebar.classList.contains("open");
  sidebar.classList.toggle("open", isOpen);
  main.inert = isOpen;
  if (isOpen) sidebar.querySelector("button").focus();
  else if (wasOpen) menu.focus();
}

function openPlace() {
  const { id } = place();
  setDrawer(false);
  if (open && open.id === id) return;
  open?.life.abort();
  open = { id, life: new AbortController() };
  show(main, id ? threadPage(id, menu, open.life.signal) : startPage(menu, open.life.signal));
}

/**
 * Resolves once events flow or cannot, so that what is read afterwards misses none.
 * @type {() => Promise<void>}
 */
const connect = () =>
  new Promise((resolve) => {
    let isFirst = true;
    const onState = (state) => {
      show(offline, state === "broken" && "Not connected. Trying again…");
      if (state === "open" && !isFirst) tell(news, "missed");
      isFirst = false;
      resolve();
    };
    const onEvent = (_, event) => tell(news, event.thread_id ? "event" : "missed", event);
    follow("api/events", { endless: true, onState, onEvent }).catch(report).finally(resolve);
  });

function onKey(event) {
  if (event.key === "Escape") setDrawer(false);
  if (event.key === "/" && !event.target.closest("input, textarea, select, dialog")) {
    event.preventDefault();
    if (menu.offsetParent) setDrawer(true);
    document.getElementById("search").focus();
  }
}

/** @type {HTMLLinkElement} */
const favicon = document.querySelector("link[rel=icon]");
favicon.setAttribute("href", favicon.href); // relative to an address that is about to change
html.dataset.theme = localStorage.getItem(THEME) ?? "";
show(
  document.body,
  button("Skip to the thread", () => main.focus(), { class: "skip" }),
  sidebar,
  h("div", { class: "scrim", onclick: () => setDrawer(false) }),
  main,
  toasts,
);
await signIn().catch(report);
await connect();
show(
  sidebar,
  h(
    "header",
    {},
    h("a", { class: "brand", href: link() }, h("img", { src: favicon.href, alt: "" }), "deerflow"),
    button(
      "New thread",
      attempt(async () => go(link(await createThread()))),
      { symbol: "plus" },
    ),
  ),
  threadList(),
  offline,
  h(
    "footer",
    {},
    h("a", { href: new URL("docs", root) }, "API reference"),
    credentials.get() && iconButton("leave", "Sign out", signOut),
    iconButton("theme", "Switch between light and dark", switchTheme),
  ),
);
document.addEventListener("keydown", onKey);
matchMedia("(max-width: 760px)").addEventListener("change", () => setDrawer(false));
onPlace(openPlace);
openPlace();
