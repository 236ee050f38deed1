// All the incidents, a page at a time. An alert's link comes here, and goes on to the incident that it was about.

import { get } from "../api.js";
import { html } from "../dom.js";
import * as format from "../format.js";
import { incidentLink, incidentListing } from "./incident-table.js";
import { anchor, chooser, heading, stack } from "../parts.js";
import { link, linkHere } from "../route.js";

const PAGE_SIZE = 50;

export function incidentsPage() {
  const narrow = (changes) => location.assign(linkHere({ ...changes, after: null, at: null }));
  const state = chooser("State", "All", (status) => narrow({ status }));
  const rows = incidentListing("The newest first", "incidents", PAGE_SIZE, {
    controls: [state.element],
    parameter: "q",
  });
  const content = stack(html("div", { class: "heading" }, heading([], "Incidents", null, [])), rows.element);

  return async function refresh(route, signal) {
    const { of: name, at, after, status, prefix, q } = route;
    const query = { name, prefix, q, open: status === "open", since: at, until: at, after, limit: PAGE_SIZE };
    let page = await get("incidents", query, signal);
    // An incident's end is dated back, so an alert can still fire after it.
    if (at && !page.incidents.length) page = await get("incidents", { ...query, since: null, limit: 1 }, signal);
    signal.throwIfAborted();
    if (at && page.incidents.length === 1 && !after) location.replace(incidentLink(page.incidents[0]));
    state.show([["open", "Open"]], status);
    const limits = [name && ` of ${name}`, prefix && ` of names that start with ${prefix}`];
    const scope = [...limits, at && ` at ${format.moment(at * 1000)}`].filter(Boolean).join("");
    const ways = [
      scope && [`Only those${scope}. `, anchor(link({ page: "incidents" }), "Show all"), " "],
      after && [anchor(linkHere({ after: null }), "Newest"), " "],
      page.next && anchor(linkHere({ after: page.next }), "Older"),
    ];
    const empty = `No ${query.open ? "open " : ""}incidents${scope}${q ? " match" : ""}. Ended ones are kept for 90 days.`;
    rows.show(page.incidents, empty, ways);
    return content;
  };
}
