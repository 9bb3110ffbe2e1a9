// What is typed and not yet sent. It lasts as long as the tab, so that a reload loses nothing.
// @ts-check

import { root } from "./api.js";

const PREFIX = `deerflow draft for ${root.pathname}`;

/**
 * The text that is kept under `name`. An empty one is not kept.
 * @param {string} name
 */
export function draft(name) {
  const key = `${PREFIX} ${name}`;
  return {
    get: () => sessionStorage.getItem(key) ?? "",
    /** @param {string} text */
    set(text) {
      sessionStorage.removeItem(key);
      try {
        if (text) sessionStorage.setItem(key, text);
      } catch {
        // It is too long for the browser's storage. It is still in its box, and can be sent.
      }
    },
  };
}
