// Batches that were refused. They are no traffic, so without this their layer would look healthy.

import { get } from "./api.js";
import * as format from "./format.js";

const CAUSES = new Map([
  [400, "a malformed request"],
  [403, "a key without the scope"],
  [404, "an unknown snapshot or version"],
  [410, "an expired version"],
  [413, "too large a body"],
  [415, "an unknown format"],
  [422, "values or columns that do not fit the layer"],
  [503, "an overloaded server or an absent store"],
]);

/** A Map from a layer's name to its lines of {operation, status, batches}. Only writes conflict, and are no traffic. */
export async function refusals(prefix, window, signal) {
  const lines = (await get("refusals", { prefix, window }, signal)).refusals;
  const ofTraffic = lines.filter(({ operation, status }) => /infer|moments/.test(operation) && status !== 409);
  return Map.groupBy(ofTraffic, (line) => line.layer);
}

/** The lines of all the layers that an alarm watches. */
export const refusedOf = (refused, { name, layers }) =>
  [...new Set([name, ...layers])].flatMap((layer) => refused.get(layer) ?? []);

function counted(lines) {
  const batches = lines.reduce((sum, line) => sum + line.batches, 0);
  return format.counted(batches, "batch", "batches");
}

export const refusedInBrief = (lines) => `${counted(lines)} refused`;

export function refusedInFull(lines) {
  const cause = (status) => (CAUSES.has(status) ? ` (${CAUSES.get(status)})` : "");
  const alike = Map.groupBy(lines, ({ operation, status }) => `for ${operation} with ${status}${cause(status)}`);
  const parts = [...alike].map(([how, own]) => `${counted(own)} ${how}`);
  return `Since it started, this server has refused ${parts.join(", and ")}. The caller’s error names the cause.`;
}
