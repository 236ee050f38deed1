// The public API. URLs are relative, so the dashboard also works behind a proxy's path prefix.

const KEY_ITEM = "batchnorm-service key";
const PATIENCE_MS = 20_000;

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

export async function get(path, query, signal) {
  let response, body;
  try {
    response = await fetch(`v1/${path}?${new URLSearchParams(query)}`, {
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

export async function allLayers(signal) {
  const layers = [];
  for (let after = ""; after !== null;) {
    const page = await get("layers", { limit: 10_000, after }, signal);
    layers.push(...page.layers);
    after = page.next;
  }
  return layers;
}
