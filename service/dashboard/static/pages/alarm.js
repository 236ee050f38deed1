// The top of a layer's, a key's or a model's page: its state, the server's remarks, its incidents and its keys.

import { reader } from "../api.js";
import { plot } from "../charts/chart.js";
import { course, measureName } from "../charts/course.js";
import { update } from "../dom.js";
import * as format from "../format.js";
import { incidentListing } from "./incident-table.js";
import { listing } from "../listing.js";
import { anchor, heading, named, pair, slot, stack } from "../parts.js";
import { link } from "../route.js";
import { badge, notes, stateCell } from "../status.js";

const KEY_COLUMNS = [
  ["Key", ({ address, title }) => (address.key ? named(title) : anchor(link(address), title)), "name"],
  ["State", stateCell],
];

/** `read` gives the server's view of a name. `show` takes that, the route, and the facts for the heading. */
export function alarmSection(name) {
  const [top, remarks, incidents] = [slot("div", "heading"), stack(), incidentListing("Incidents", "incidents", 5)];
  const keys = listing({ title: "Keys", noun: "keys", pageSize: 10, keyOf: ({ title }) => title, parameter: "key" });
  const [plots, pictures] = [[], pair()];

  function showCharts({ charts, incidents }) {
    while (plots.length < charts.length) pictures.append(plots[plots.push(plot("The latest steps")) - 1].element);
    plots.forEach((each, place) => (each.element.hidden = place >= charts.length));
    charts.forEach(({ title, measure, of, steps, ...about }, place) =>
      plots[place].show({ title, remark: `${measureName(measure, of) || "rows"} in the latest steps` }, (width) =>
        course({ measure, steps, incidents: incidents.filter(concerns(about)), height: 130 }, width),
      ),
    );
  }

  return {
    element: stack(top, remarks, incidents.element, keys.element, pictures),
    read: ({ source, until, key }, signal) =>
      reader("dashboard/layers", name, signal)("", { source, until, q: key, limit: keys.limit() }),
    show(subject, { source, until }, facts) {
      const { owner, key, state } = subject;
      const trail = owner ? [[link({ ...owner.address, source, until }), owner.title]] : [];
      const all = [subject.what, ...facts, `steps of ${format.duration(subject.step)}`];
      update(top, heading(trail, named(key ?? name), badge(state), all));
      update(remarks, notes(subject.notes));
      const every = anchor(link({ page: "incidents", of: (owner ?? subject).address.name }), "All its incidents");
      const empty = `No incidents${source ? ` of ${source}` : ""}${until ? " up to that time" : ""}.`;
      incidents.show(subject.incidents, empty, subject.has_more_incidents && ["Only the latest are listed. ", every]);
      keys.element.hidden = !subject.keys;
      if (subject.keys) keys.show({ ...subject.keys, columns: KEY_COLUMNS });
      showCharts(subject);
    },
  };
}

const concerns = (chart) => (incident) =>
  incident.delivery === chart.delivery &&
  (!chart.column || incident.channels.some(({ name }) => name === chart.column));
