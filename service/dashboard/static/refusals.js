// Batches that were refused. They are no traffic, so without this their layer would look idle.

import { get } from "./api.js";
import * as format from "./format.js";

const CAUSES = new Map([
  [400, "a malformed request"],
  [403, "a key without the scope"],
  [404, "an unknown snapshot or version"],
  [409, "a conflict, such as a frozen layer"],
  [410, "an expired version"],
  [413, "too large a body"],
  [415, "an unknown format"],
  [422, "values or columns that do not fit the layer"],
  [503, "an overloaded server or an absent store"],
]);

/** A Map from a layer's name to its lines of {operation, status, batches}. */
export async function refusals(prefix, window, signal) {
  return Map.groupBy((await get("refusals", { prefix, window }, signal)).refusals, (line) => line.layer);
}

/** A refused write does not explain why a layer has no traffic. Moments may be either, but only writes conflict. */
export const refusesTraffic = (lines) =>
  Boolean(lines?.some(({ operation, status }) => /infer|moments/.test(operation) && status !== 409));

function counted(lines) {
  const batches = lines.reduce((sum, line) => sum + line.batches, 0);
  return format.counted(batches, "batch", "batches");
}

export const refusedInBrief = (lines) => `${counted(lines)} refused`;

export function refusedInFull(lines) {
  const cause = (status) => (CAUSES.has(status) ? ` (${CAUSES.get(status)})` : "");
  const alike = Map.groupBy(lines, ({ operation, status }) => `for ${operation} with ${status}${cause(status)}`);
  const parts = [...alike].map(([how, own]) => `${counted(own)} ${how}`);
  return `Since it started, this server has refused ${parts.join(", and ")}.`;
}
