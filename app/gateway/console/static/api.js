// Requests to the server. Its root is found from this file's URL, so that any prefix works.
// @ts-check

import { parse } from "./format.js";

export const root = new URL("../../../", import.meta.url);

const STORED = `deerflow credentials for ${root.pathname}`;

/** Headers that go with every request. They last as long as the tab. */
export const credentials = {
  get: () => JSON.parse(sessionStorage.getItem(STORED) ?? "null"),
  /** @param {object | null} headers */
  set: (headers) => sessionStorage.setItem(STORED, JSON.stringify(headers)),
  /**
   * Called after a 401 or a 403. The request is sent again if it resolves to true.
   * @type {(refusal: ApiError) => Promise<boolean>}
   */
  renew: async () => false,
};

export class ApiError extends Error {
  /**
   * @param {string} message
   * @param {number} status
   */
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

/**
 * A template tag that keeps each value inside its own part of a URL.
 * @type {(parts: TemplateStringsArray, ...values: (string | number | boolean)[]) => string}
 */
export const path = (parts, ...values) => String.raw(parts, ...values.map(encodeURIComponent));

/**
 * `once` is a credential to try in place of the stored one.
 * @param {string} method
 * @param {string} url
 * @param {{body?: object, headers?: object, signal?: AbortSignal, once?: object}} [options]
 */
export async function request(method, url, { body, headers, signal, once } = {}) {
  const sent = once ?? credentials.get();
  const response = await fetch(new URL(url, root), {
    method,
    signal,
    cache: "no-store",
    headers: {
      ...sent,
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
  const refusal = new ApiError(reason, response.status);
  if (once || ![401, 403].includes(response.status)) throw refusal;
  const isRenewed = JSON.stringify(sent) !== JSON.stringify(credentials.get());
  if (!isRenewed && !(await credentials.renew(refusal))) throw refusal;
  return request(method, url, { body, headers, signal });
}

/** @type {(...given: Parameters<typeof request>) => Promise<any>} */
async function json(method, url, options) {
  const text = await (await request(method, url, options)).text();
  return text ? parse(text) : null;
}

/** @type {(url: string, signal?: AbortSignal) => Promise<any>} */
export const get = (url, signal) => json("GET", url, { signal });
/** @type {(url: string, body?: object, signal?: AbortSignal) => Promise<any>} */
export const post = (url, body = {}, signal = undefined) => json("POST", url, { body, signal });
/** @param {string} url */
export const remove = (url) => json("DELETE", url);
