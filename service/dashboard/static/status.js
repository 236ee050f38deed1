// The one word for a layer, a model, a source or a channel.

import { html } from "./dom.js";

/** The most urgent first. */
export const STATUSES = new Map([
  ["drifted", { label: "Drifted", tone: "drifted" }],
  ["refused", { label: "Refused", tone: "drifted" }],
  ["source", { label: "Bad source", tone: "warning" }],
  ["unconfirmed", { label: "Unconfirmed", tone: "idle" }],
  ["steady", { label: "Steady", tone: "steady" }],
  ["idle", { label: "No traffic", tone: "idle" }],
]);
const URGENCY = new Map([...STATUSES.keys()].map((status, rank) => [status, rank]));

export const urgency = (status) => URGENCY.get(status);

/** Without a `threshold`, as for a model, the score says nothing by itself. */
export function statusOf(verdict, refused = false) {
  if (!verdict?.samples) return refused ? "refused" : "idle";
  if (verdict.drifted) return "drifted";
  if (verdict.drifted_sources?.length || verdict.sources?.some((source) => source.drifted)) return "source";
  return verdict.score > verdict.threshold ? "unconfirmed" : "steady";
}

export function badge(status) {
  const { label, tone } = STATUSES.get(status);
  return html("span", { class: `badge ${tone}` }, label);
}
