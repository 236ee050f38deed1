// Incidents as rows of a table.

import { html } from "../dom.js";
import * as format from "../format.js";
import { listing } from "../listing.js";
import { anchor } from "../parts.js";
import { link } from "../route.js";
import { badge } from "../status.js";

export const incidentLink = ({ id }) => link({ page: "incidents", name: id });

/** "since 10:00:00" or "10:00:00 – 13:00:00" */
const timeOf = ({ start, end }) => (end ? format.span([start, end]) : `since ${format.moment(start)}`);
export const lengthOf = ({ start, end }) => format.elapsed(start, end ?? Date.now());

const whyEnded = ({ ended_by: why }) => !["mended", "accepted"].includes(why) && why;

const COLUMNS = [
  ["State", (each) => [badge(each.state), html("small", {}, whyEnded(each))], "fitted"],
  ["What", (each) => [anchor(incidentLink(each), each.summary), html("small", {}, timeOf(each))], "sentence"],
  ["Reasons", ({ reasons }) => reasons.join(", "), "name wide"],
  ["For", lengthOf, "number roomy"],
];

/** A card. `show` takes the incidents, what to say if there are none, and a remark for its foot. */
export function incidentListing(title, noun, pageSize, { controls = [], parameter = null } = {}) {
  const rows = listing({ title, noun, pageSize, keyOf: ({ id }) => id, controls, parameter });
  return {
    element: rows.element,
    show: (incidents, empty, remark = null) => rows.show({ columns: COLUMNS, rows: incidents, empty, remark }),
  };
}
