// Does anything need me? The open incidents, then the recent ones, then everything that is watched.

import { get } from "../api.js";
import { command } from "../commands.js";
import { html, update } from "../dom.js";
import * as format from "../format.js";
import { incidentListing } from "./incident-table.js";
import { listing } from "../listing.js";
import { sourceName } from "../names.js";
import { anchor, callout, chooser, gauge, named, notice, paragraph, slot, some, stack } from "../parts.js";
import { WINDOWS, amend, link, linkHere } from "../route.js";
import { LABELS, notes, stateCell } from "../status.js";

const MOST_INCIDENTS = 100; // of the open ones, and of the newest; their own page has the rest

export function overviewPage() {
  const [top, warnings] = [slot("div", "heading answer"), stack()];
  const [open, ended] = [incidentListing("Open incidents", "open", 10), incidentListing("Recently ended", "ended", 5)];
  const status = chooser("State", "All", (status) => amend({ status }, true));
  const keyOf = ({ what, title }) => `${what} ${title}`;
  const rows = listing({ title: "Layers and models", noun: "layers", pageSize: 50, keyOf, controls: [status.element] });
  const content = stack(top, warnings, open.element, ended.element, rows.element);
  const empty = () =>
    notice(
      "No layers yet",
      paragraph("To watch a table lose a column and a camera go bad, run:"),
      command("bnserve demo"),
      paragraph("Or create a layer through ", html("a", { href: "docs" }, "the API"), ". It will appear here."),
    );
  let wantsRows = false;
  top.addEventListener("click", ({ target }) => (wantsRows = Boolean(target.closest("a"))));

  return async function refresh(route, signal) {
    const { window, model, q } = route;
    const [view, opened, newest] = await Promise.all([
      get("dashboard/overview", { window, model, q, status: route.status, limit: rows.limit() }, signal),
      readIncidents(model, true, signal),
      readIncidents(model, false, signal),
    ]);
    signal.throwIfAborted();
    if (!view.alarms && !newest.length && !model) return empty();
    update(top, answer(view));
    update(warnings, notes(view.notes), model && modelNote(model, view));
    const everyOpen = link({ page: "incidents", status: "open", prefix: model });
    open.element.hidden = !opened.length;
    open.show(opened, "", view.open > opened.length && anchor(everyOpen, `All ${format.count(view.open)}`));
    const over = newest.filter(({ end }) => end).sort((a, b) => Date.parse(b.end) - Date.parse(a.end));
    ended.element.hidden = !over.length;
    ended.show(over, "", anchor(link({ page: "incidents", prefix: model }), "All incidents"));
    status.show(LABELS, route.status);
    rows.show({ ...view, columns: columns(window), empty: whyEmpty(view, route) });
    if (wantsRows) rows.element.scrollIntoView();
    wantsRows = false;
    return content;
  };
}

async function readIncidents(model, open, signal) {
  const scopes = model ? [{ name: model }, { prefix: `${model}.` }] : [{}];
  const pages = await Promise.all(
    scopes.map((scope) => get("incidents", { ...scope, open, limit: MOST_INCIDENTS }, signal)),
  );
  return pages.flatMap((page) => page.incidents).sort((a, b) => Date.parse(b.start) - Date.parse(a.start));
}

function answer({ open, tallies, notes: blind }) {
  const calm = blind.length ? "The monitor is blind" : "No open incidents";
  const tally = ([status, label]) => {
    const attributes = { class: "button", href: linkHere({ status, q: null }), "data-key": status };
    return html("a", attributes, html("strong", {}, format.count(tallies[status])), ` ${label.toLowerCase()}`);
  };
  return [
    html("h1", { class: open || blind.length ? "bad" : "good" }, open ? format.counted(open, "open incident") : calm),
    html("p", { class: "controls" }, LABELS.filter(([status]) => tallies[status]).map(tally)),
  ];
}

function modelNote(model, { alarms }) {
  const snapshots = anchor(link({ page: "models/snapshots", name: model }), "Its snapshots");
  const what = alarms ? [`Only ${model} and the layers under it. `, snapshots] : `No model or layer is named ${model}`;
  return callout("calm", what, ". ", anchor(linkHere({ model: null }), "Show all"), ".");
}

function whyEmpty({ found }, { q, status }) {
  if (!found) return q ? `No layer, model, key or source has “${q}” in its name.` : "No layers.";
  const show = anchor(linkHere({ status: null }), `Show the ${format.count(found)} with another`);
  return [`No ${q ? "match" : "layer or model"} has the state ${new Map(LABELS).get(status) ?? status}. `, show, "."];
}

function driftCell({ address, drift }) {
  if (!drift) return format.NOTHING;
  const source = (source) => anchor(link({ ...address, source }), sourceName(source));
  const worst = drift.worst_channel;
  const where = [
    worst && drift.drifted && [named(format.channelName(worst)), ` (${worst.reasons.join(", ")}) `],
    drift.kind === "statistics"
      ? "from its statistics"
      : drift.drifted_sources.length > 0 && ["from ", some(drift.drifted_sources, source)],
  ];
  return [gauge({ ...drift, ...worst }), html("small", {}, where)];
}

const columns = (window) => [
  ["Name", ({ address, title, what }) => [anchor(link(address), title), html("small", {}, what)], "name"],
  ["State", stateCell],
  [`Drift over ${WINDOWS.get(window)}`, driftCell, "name"],
  ["Rows", ({ drift }) => drift && format.count(drift.samples), "number wide"],
];
