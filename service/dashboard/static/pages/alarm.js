// The top of a layer's or a model's page: how it is watched, and its incidents.

import { get, list } from "../api.js";
import { bnserve } from "../commands.js";
import { html, update } from "../dom.js";
import * as format from "../format.js";
import { incidentListing } from "./incident-table.js";
import { keyOf } from "../names.js";
import { anchor, callout, named, paragraph, some, stack } from "../parts.js";
import { refusals, refusedInFull, refusedOf } from "../refusals.js";
import { link } from "../route.js";
import { blindWarning, misfitWarning } from "../status.js";

const MOST_ENDED = 200; // of the latest, up to the window's end

/** `own` is the alarm of this name. `owner` is that of the model or the table to which a layer belongs. */
export async function readAlarm(name, route, signal) {
  const [{ alarms, blind }, refused] = await Promise.all([
    get("alarms", { of: name }, signal),
    refusals(name, route.window, signal),
  ]);
  const own = alarms.find((alarm) => alarm.name === name);
  const owner = alarms.find((alarm) => alarm !== own);
  const key = owner?.watches === "table" ? keyOf(name) : null;
  const lists = alarms.flatMap((alarm) => {
    const scope = { name: alarm.name, key: alarm === owner ? key : null };
    return [
      list("incidents", "incidents", { ...scope, open: true }, signal),
      get("incidents", { ...scope, until: route.until, limit: MOST_ENDED }, signal).then((page) => page.incidents),
    ];
  });
  const isShown = ({ source }) => !route.source || [null, route.source].includes(source);
  const byId = new Map(
    (await Promise.all(lists))
      .flat()
      .filter(isShown)
      .map((incident) => [incident.id, incident]),
  );
  const incidents = [...byId.values()].sort((a, b) => !b.end - !a.end || Date.parse(b.start) - Date.parse(a.start));
  return { own, owner, key, blind, incidents, refused: refusedOf(refused, own ?? { name, layers: [] }) };
}

export const alarmFacts = ({ step, feeds }) => [
  `steps of ${format.duration(step)}`,
  feeds.watching > 0 && `${format.counted(feeds.watching, "feed")} watched`,
  feeds.learning > 0 && `${format.counted(feeds.learning, "feed")} learning`,
];

/** `show` takes what `readAlarm` gives, with the route and `unfit`: the layers whose latest version misfits. */
export function alarmSection() {
  const [warnings, incidents] = [stack(), incidentListing("Incidents", 5)];
  return {
    element: stack(warnings, incidents.element),
    show(view) {
      const { own, owner, blind, refused, unfit, route } = view;
      const alarm = own ?? owner;
      update(
        warnings,
        blindWarning(blind),
        refused.length > 0 && callout("warning", refusedInFull(refused)),
        unfit.slice(0, 1).map(({ name, latest_misfit }) => misfitWarning(name, latest_misfit)),
        alarm && settingsNotes(alarm),
      );
      const all = anchor(link({ page: "incidents", of: alarm?.name }), "All its incidents");
      const remark = view.incidents.length >= MOST_ENDED && ["Only the latest are listed and marked. ", all];
      incidents.show(
        view.incidents,
        `No incidents${route.source ? ` of ${route.source}` : ""}${route.until ? " up to that time" : ""}.`,
        remark,
      );
    },
  };
}

function settingsNotes({ name, state, paused_until, learning, muted, feeds }) {
  const paused = `Paused until ${format.moment(paused_until)}: nothing is judged or learnt. To resume:`;
  const learns = `It learns for at least ${format.duration(learning)}. `;
  return [
    state === "paused" &&
      html("div", { class: "callout warning prose" }, paragraph(paused), bnserve("alarm", name, "--pause", 0)),
    state === "learning" &&
      feeds.learning > 0 &&
      callout("calm", learns, "Until then, only what is wrong at any hour opens an incident."),
    muted.length > 0 && callout("calm", "These channels are muted, and open no incident: ", some(muted, named), "."),
  ];
}
