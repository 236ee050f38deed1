// Does anything need me? The open incidents, then the recent ones, then everything that is watched.

import { get, unlessBlind } from "../api.js";
import { bnserve } from "../commands.js";
import { html, update } from "../dom.js";
import * as format from "../format.js";
import { incidentListing } from "./incident-table.js";
import { listing } from "../listing.js";
import { isWithin } from "../names.js";
import { FILTERS, alarmRows, columns, found, hasStatus, whyEmpty } from "./overview-rows.js";
import { anchor, callout, chooser, note, notice, paragraph, slot, stack } from "../parts.js";
import { refusals } from "../refusals.js";
import { amend, currentRoute, link, linkHere } from "../route.js";
import { blindWarning } from "../status.js";

const MOST_INCIDENTS = 100; // of the open ones, and of the newest; their own page has the rest
const LAG_WORTH_SAYING = 5; // seconds
const TALLIED = ["refused", "unfit", "paused", "muted", "learning", "drifted"];

export function overviewPage() {
  const [top, warnings, lag] = [slot("div", "heading answer"), stack(), note()];
  const [open, ended] = [incidentListing("Open incidents", 10), incidentListing("Recently ended", 5)];
  const status = chooser("Status", "All", (status) => {
    amend({ status });
    rows.redraw();
  });
  const keyOf = (row) => `${row.page} ${row.name}`;
  const rows = listing({ title: "Layers and models", noun: "layers", pageSize: 50, keyOf, controls: [status.element] });
  const content = stack(top, warnings, open.element, ended.element, rows.element, lag);
  const empty = () =>
    notice(
      "No layers yet",
      paragraph("To watch a table lose a column and a camera go bad, run:"),
      bnserve("demo"),
      paragraph("Or create a layer through ", html("a", { href: "docs" }, "the API"), ". It will appear here."),
    );

  return async function refresh({ window, model }, signal) {
    const [{ alarms, blind }, ranking, refused, opened, newest] = await Promise.all([
      get("alarms", {}, signal),
      get("drift", { window }, signal).catch(unlessBlind),
      refusals("", window, signal),
      readIncidents(model, true, signal),
      readIncidents(model, false, signal),
    ]);
    signal.throwIfAborted();
    if (!alarms.length && !newest.length) return empty();
    const all = alarmRows(
      alarms.filter(({ name }) => !model || isWithin(name, model)),
      ranking,
      refused,
    );
    const count = all.reduce((sum, row) => sum + row.alarm.open, 0);
    update(top, answer(all, count, blind));
    update(warnings, blindWarning(blind), model && modelNote(model, all));
    const everyOpen = link({ page: "incidents", status: "open", prefix: model });
    open.element.hidden = !opened.length;
    open.show(opened, "", count > opened.length && anchor(everyOpen, `All ${format.count(count)}`));
    const over = newest.filter(({ end }) => end).sort((a, b) => Date.parse(b.end) - Date.parse(a.end));
    ended.element.hidden = !over.length;
    ended.show(over, "", anchor(link({ page: "incidents", prefix: model }), "All incidents"));
    status.show(FILTERS, currentRoute().status);
    const find = (text) => found(all, text, currentRoute());
    rows.show({ columns: columns(window), find, empty: (text) => whyEmpty(all, text, currentRoute()) });
    const age = Math.ceil(ranking?.age);
    update(lag, age >= LAG_WORTH_SAYING && `With so many busy layers, their drift is up to ${age} s old.`);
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

function answer(rows, open, blind) {
  const calm = blind.length ? "The monitor is blind" : "No open incidents";
  const tallies = FILTERS.filter(([status]) => TALLIED.includes(status)).map(([status, label]) => {
    const count = rows.filter((row) => hasStatus(row, status)).length;
    const attributes = { class: "button", href: linkHere({ status }), "data-key": status };
    return count > 0 && html("a", attributes, html("strong", {}, format.count(count)), ` ${label.toLowerCase()}`);
  });
  return [
    html("h1", { class: open || blind.length ? "bad" : "good" }, open ? format.counted(open, "open incident") : calm),
    html("p", { class: "controls" }, tallies),
  ];
}

const modelNote = (model, rows) =>
  callout(
    "calm",
    rows.length
      ? [
          `Only ${model} and the layers under it. `,
          anchor(link({ page: "models/snapshots", name: model }), "Its snapshots"),
        ]
      : `No model or layer is named ${model}`,
    [". ", anchor(linkHere({ model: null }), "Show all"), "."],
  );
