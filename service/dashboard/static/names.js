// How layers, keys, sources and pins are named.

const UNPINNED = "_none";
const POOLED = "_other";

/** A key as its sender wrote it, from the name of its layer. */
export const keyOf = (layer) => decodeURIComponent(layer.split(".").at(-1).replaceAll("_", "%"));

export const isWithin = (name, model) => name === model || name.startsWith(`${model}.`);

/** As the API's `pinned_to` takes it. */
export const pinKey = ({ snapshot, version }) => snapshot ?? String(version ?? UNPINNED);

export function pinName(key) {
  if (key === UNPINNED) return "unpinned";
  if (key === POOLED) return "other pins";
  return /^\d+$/.test(key) ? `version ${key}` : key;
}

export const sourceName = (source) => (source === POOLED ? "other sources" : source);

/** "source cam7", or null for a whole feed. */
export function partOf({ source, snapshot: tag, key }) {
  const part = Object.entries({ source, tag, key }).find(([, name]) => name !== null);
  return part?.join(" ") ?? null;
}
