// Asking for an API key, or for the header that a project's `auth` reads.

import { credentials, request } from "./api.js";
import { ask } from "./dialogs.js";
import { field, h } from "./dom.js";

const { access } = document.documentElement.dataset;
const byKey = access === "key";
const PROBE = "api/console/graphs";
let asking = null;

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
    required: true,
    async submit() {
      const given = { [name.value.trim()]: value.value.trim() };
      if (!/^[\w-]+$/.test(name.value.trim()) || /[^ -~]/.test(value.value.trim())) {
        throw new Error("A header's name is one word, and its value has only ASCII characters.");
      }
      await request("GET", PROBE, { once: given });
      credentials.set(given);
    },
  });
}

credentials.renew = (reason) => (asking ??= form(reason).finally(() => (asking = null)));

/** A project's `auth` may read a cookie, so there the console asks only once it is refused. */
export async function signIn() {
  if (byKey && !credentials.get()) await credentials.renew();
  else if (access !== "open") {
    // A handler may turn a stranger away with 403 as well as with 401.
    await request("GET", PROBE).catch((error) =>
      error.status === 403 ? credentials.renew(error.message) : Promise.reject(error),
    );
  }
}

export function signOut() {
  credentials.set(null);
  location.reload();
}
