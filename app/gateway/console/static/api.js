// Requests to the server. Its root is found from this file's URL, so that any prefix works.

import { parse } from "./format.js";

export const root = new URL("../../../", import.meta.url);

const STORED = `deerflow credentials for ${root.pathname}`;

/** Headers that go with every request. They last as long as the tab. */
export const credentials = {
  get: () => JSON.parse(sessionStorage.getItem(STORED)),
  set: (headers) => sessionStorage.setItem(STORED, JSON.stringify(headers)),
  /** Called with the server's reason for a 401. The request is sent again once it resolves. */
  renew: null,
};

export class ApiError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

/** A template tag that keeps each value inside its own part of a URL. */
export const path = (parts, ...values) => String.raw(parts, ...values.map(encodeURIComponent));

/**
 * `once` is a credential to try in place of the stored one.
 * @param {string} method
 * @param {string} url
 * @param {{body?: object, headers?: object, signal?: AbortSignal, once?: object}} [options]
 */
export async function request(method, url, { body, headers, signal, once } = {}) {
  const response = await fetch(new URL(url, root), {
    method,
    signal,
    cache: "no-store",
    headers: {
      ...(once ?? credentials.get()),
      ...headers,
      ...(body && { "Content-Type": "application/json" }),
    },
    body: body && JSON.stringify(body),
  }).catch((error) => {
    throw signal?.aborted ? error : new ApiError("The server cannot be reached.", 0);
  });
  if (response.ok) return response;
  const detail = (await response.json().catch(() => null))?.detail;
  const reason = typeof detail === "string" ? detail : `The server answered ${response.status}.`;
  if (response.status !== 401 || once) throw new ApiError(reason, response.status);
  await credentials.renew(reason);
  return request(method, url, { body, headers, signal });
}

async function json(method, url, options) {
  const text = await (await request(method, url, options)).text();
  return text ? parse(text) : null;
}

export const get = (url, signal) => json("GET", url, { signal });
export const post = (url, body = {}, signal = undefined) => json("POST", url, { body, signal });
export const remove = (url) => json("DELETE", url);
