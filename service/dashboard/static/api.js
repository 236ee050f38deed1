// The public API. URLs are relative, so the dashboard also works behind a proxy's path prefix.

const KEY_ITEM = "batchnorm-service key";
const PATIENCE_MS = 60_000; // for a large report; a server that hangs is noticed by `isAlive` long before

/** A refusal by the server, or no answer at all (status 0). */
export class ApiError extends Error {
  constructor(status, code, detail) {
    super(detail);
    this.status = status;
    this.code = code;
  }
}

export const apiKey = {
  get: () => sessionStorage.getItem(KEY_ITEM),
  set: (key) => sessionStorage.setItem(KEY_ITEM, key),
  forget: () => sessionStorage.removeItem(KEY_ITEM),
};

/** Parameters without a value are left out. */
export async function get(path, query, signal) {
  const given = Object.entries(query).filter(([, value]) => value !== null && value !== undefined);
  let response, body;
  try {
    response = await fetch(`v1/${path}?${new URLSearchParams(given)}`, {
      headers: apiKey.get() ? { Authorization: `Bearer ${apiKey.get()}` } : {},
      cache: "no-store",
      signal: AbortSignal.any([signal, AbortSignal.timeout(PATIENCE_MS)]),
    });
    body = await response.json();
  } catch {
    throw new ApiError(0, null, "the server does not answer"); // also a proxy's own error page
  }
  if (!response.ok) throw new ApiError(response.status, body.code, body.detail ?? `status ${response.status}`);
  return body;
}

/** A blind monitor gives no verdict on drift. The rest of the page must still show. */
export function unlessBlind(error) {
  if (error.code === "monitor_blind") return null;
  throw error;
}

/** Reads the parts of one layer or model: `read("/drift", {window})`. */
export const reader =
  (noun, name, signal) =>
  (part, query = {}) =>
    get(`${noun}/${encodeURIComponent(name)}${part}`, query, signal);

export const isAlive = (patienceMs) =>
  fetch("healthz", { cache: "no-store", signal: AbortSignal.timeout(patienceMs) }).then(
    () => true,
    () => false,
  );
