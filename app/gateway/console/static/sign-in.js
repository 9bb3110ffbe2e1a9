// Asking for an API key, or for the header that a project's `auth` reads.
// @ts-check

import { credentials, get, request, root } from "./api.js";
import { ask } from "./dialogs.js";
import { field, h } from "./dom.js";
import { link } from "./router.js";

const { access } = document.documentElement.dataset;
const byKey = access === "key";
const PROBE = "api/console/user";
const USER = `deerflow user of ${root.pathname}`;
/** @type {Promise<unknown> | null} */
let asking = null;

/** @param {string} [reason] */
function form(reason) {
  const name = h("input", {
    value: byKey ? "X-Api-Key" : "Authorization",
    required: true,
    spellcheck: "false",
  });
  const value = h("input", {
    type: "password",
    autocomplete: "off",
    required: true,
    autofocus: true,
  });
  const fields = byKey
    ? field("API key", value)
    : [
        field("Header", name),
        field("Value", value, "As a client sends it, such as “Bearer” and a token."),
      ];
  const note = "It is kept in this tab only, and sent only to this server.";
  return ask({
    title: "Sign in",
    body: [
      h(
        "p",
        {},
        credentials.get() && reason ? `${reason}.` : `This server needs a credential. ${note}`,
      ),
      fields,
    ],
    action: "Sign in",
    kind: "sign-in",
    required: true,
    async submit() {
      const given = { [name.value.trim()]: value.value.trim() };
      if (!/^[\w-]+$/.test(name.value.trim()) || /[^ -~]/.test(value.value.trim())) {
        throw new Error("A header's name is one word, and its value has only ASCII characters.");
      }
      await admit(await (await request("GET", PROBE, { once: given })).json(), given);
    },
  });
}

/**
 * Forget all that this tab has kept, drafts included, and load the page again.
 * @param {object | null} headers
 */
function startOver(headers = null) {
  addEventListener("pagehide", () => {
    for (const key of Object.keys(sessionStorage))
      if (key.startsWith("deerflow ")) sessionStorage.removeItem(key);
    credentials.set(headers);
  });
  history.replaceState(null, "", link());
  location.reload();
}

/**
 * Another user gets a new page. For them this never resolves, so that no request that the last
 * user has left waiting is sent in their name.
 * @param {{identity: string | null}} user
 * @param {object | null} headers
 */
async function admit({ identity }, headers) {
  if (![null, String(identity)].includes(sessionStorage.getItem(USER))) {
    startOver(headers);
    await new Promise(() => {});
  }
  credentials.set(headers);
  sessionStorage.setItem(USER, String(identity));
}

/** A 403 may come from `authenticate`, or only say that this user may not do this. */
const isTurnedAway = () =>
  request("GET", PROBE, { once: credentials.get() ?? {} }).then(
    () => false,
    (error) => [401, 403].includes(error.status),
  );

credentials.renew = async ({ status, message }) => {
  if (status === 403 && !(access === "user" && (await isTurnedAway()))) return false;
  await (asking ??= form(message).finally(() => (asking = null)));
  return true;
};

/**
 * A project's `auth` may read a cookie, so there the console asks only once it is refused. Call
 * this again after a break in the connection, since a cookie may have become another user's.
 */
export async function signIn() {
  if (byKey && !credentials.get()) await form();
  else if (access !== "open") await admit(await get(PROBE), credentials.get());
}

export const signOut = () => startOver();
