// How sources, pins and feeds are named.

const UNPINNED = "_none";
const POOLED = "_other";

/** As the API's `pinned_to` takes it. */
export const pinKey = ({ snapshot, version }) => snapshot ?? String(version ?? UNPINNED);

export function pinName(key) {
  if (key === UNPINNED) return "unpinned";
  if (key === POOLED) return "other pins";
  return /^\d+$/.test(key) ? `version ${key}` : key;
}

export const sourceName = (source) => (source === POOLED ? "other sources" : source);

/** "source cam7", or null for a whole feed. */
export function partOf({ source, snapshot: tag, key, delivery = false }) {
  const part = Object.entries({ source, tag, key }).find(([, name]) => name !== null);
  return [part?.join(" "), delivery && "the deliveries"].filter(Boolean).join(" of ") || null;
}
