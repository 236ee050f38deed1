// The keys of a table, by their own names, with the troubled ones first.

import { list } from "../api.js";
import * as format from "../format.js";
import { incidentLink } from "./incident-table.js";
import { listing, matching } from "../listing.js";
import { keyOf } from "../names.js";
import { anchor, named } from "../parts.js";
import { link } from "../route.js";
import { badge } from "../status.js";

const MOST_KEYS = 10_000; // each page costs the server as much as all of them

/** A key may have a feed without a layer, or a layer without a feed. */
export async function readKeys(table, incidents, signal) {
  const feeds = await list(`layers/${table.name}/alarm`, "feeds", { limit: MOST_KEYS }, signal);
  const keys = new Map(table.layers.map((layer) => [keyOf(layer), { layer }]));
  const note = (key, facts) => key !== null && keys.set(key, { ...facts, ...keys.get(key) });
  for (const { key, state } of feeds) note(key, { state });
  for (const incident of incidents) note(incident.key, { incident }); // an open one comes first, and stays
  const rank = ({ incident }) => (incident ? Number(Boolean(incident.end)) : 2);
  const collator = new Intl.Collator("en", { numeric: true });
  const rows = [...keys].map(([key, facts]) => ({ key, ...facts }));
  return rows.sort((a, b) => rank(a) - rank(b) || collator.compare(a.key, b.key));
}

const COLUMNS = [
  ["Key", ({ key, layer }) => (layer ? anchor(link({ page: "layers", name: layer }), key) : named(key)), "name"],
  ["Status", ({ incident, state }) => badge(incident?.state === "open" ? "incident" : (state ?? "idle"))],
  [
    "Latest incident",
    ({ incident }) =>
      incident && anchor(incidentLink(incident), `${incident.reasons.join(", ")}, ${format.moment(incident.start)}`),
    "name",
  ],
];

export function keyListing() {
  const rows = listing({ title: "Keys", noun: "keys", pageSize: 10, keyOf: ({ key }) => key, parameter: "key" });
  return {
    element: rows.element,
    show(keys) {
      rows.element.hidden = !keys;
      if (keys) rows.show({ columns: COLUMNS, find: (text) => matching(keys, text, ({ key }) => [key]) });
    },
  };
}
