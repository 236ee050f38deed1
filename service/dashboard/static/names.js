// How layers, models and pins are named.

export const UNPINNED = "_none";
export const POOLED = "_other";

/** The innermost of `models`, a Map or a Set of names, that a layer belongs to. */
export function ownerOf(layer, models) {
  for (let name = layer; name; name = name.slice(0, Math.max(0, name.lastIndexOf(".")))) {
    if (models.has(name)) return name;
  }
  return null;
}

/** As the API's `pinned_to` takes it. */
export const pinKey = ({ snapshot, version }) => snapshot ?? String(version ?? UNPINNED);

export function pinName(key) {
  if (key === UNPINNED) return "unpinned";
  if (key === POOLED) return "other pins";
  return /^\d+$/.test(key) ? `version ${key}` : key;
}

export const sourceName = (source) => (source === POOLED ? "other sources" : source);
