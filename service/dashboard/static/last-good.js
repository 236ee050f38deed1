// The snapshot that mends a model's statistics. Times cannot tell: a tag may have been moved to the bad version.

import { reader } from "./api.js";

/** The newest of the model's `snapshots` in which the layer that was spoilt first still fitted its traffic. */
export async function lastGoodTag(layers, snapshots, query, signal) {
  const spoilt = layers.filter(({ reasons }) => reasons.includes("statistics"));
  const [first] = spoilt.sort((a, b) => Date.parse(a.since) - Date.parse(b.since));
  if (!first || !snapshots.length) return null;
  const read = reader("layers", first.name, signal);
  const [{ channels }, own] = await Promise.all([read("/drift", query), read("/snapshots")]);
  const channel = channels.find(({ reasons }) => reasons.includes("statistics"));
  const good = channel && (await read("/history", { ...query, channels: channel.index })).explanation.last_good;
  const early = new Set(own.snapshots.filter(({ version }) => good && version <= good.version).map(({ tag }) => tag));
  const sound = snapshots.filter(({ tag }) => early.has(tag));
  return sound.sort((a, b) => Date.parse(b.tagged_at) - Date.parse(a.tagged_at))[0]?.tag ?? null;
}
