// The overview's table: one row for each alarm, the most urgent first. A search also finds layers and keys within them.

import { html } from "../dom.js";
import * as format from "../format.js";
import { matching } from "../listing.js";
import { keyOf, sourceName } from "../names.js";
import { anchor, gauge, named, some } from "../parts.js";
import { refusedInBrief, refusedOf } from "../refusals.js";
import { WINDOWS, link, linkHere } from "../route.js";
import { badge, driftOf, labelOf, statusOf } from "../status.js";

const URGENT = ["incident", "refused", "unfit", "paused"]; // in this order, and before any drift
const STATUSES = [...URGENT, "learning", "watching", "idle"];
const DRIFTS = ["drifted", "source", "unconfirmed", "steady"];

export const FILTERS = [...[...STATUSES, ...DRIFTS].map((status) => [status, labelOf(status)]), ["muted", "Muted"]];

export const hasStatus = (row, status) =>
  status === "muted"
    ? row.alarm?.muted.length > 0
    : [row.status, row.drift, row.status !== "idle" && row.alarm?.state].includes(status);

const byName = (lines = []) => new Map(lines.map((line) => [line.name, line]));

export function alarmRows(alarms, ranking, refusals) {
  const [ofLayers, ofModels] = [byName(ranking?.layers), byName(ranking?.models)];
  const rows = alarms.map((alarm) => {
    const { name, layers } = alarm;
    const isModel = alarm.watches === "model";
    const verdict = (isModel ? ofModels : ofLayers).get(name);
    const verdicts = (isModel ? layers : [name]).map((layer) => ofLayers.get(layer)).filter(Boolean);
    const refused = refusedOf(refusals, alarm);
    const members = layers.map((layer) => {
      const own = ofLayers.get(layer);
      return {
        page: "layers",
        name: layer,
        title: isModel ? layer : keyOf(layer),
        of: alarm,
        verdict: own,
        drift: own && driftOf(own),
      };
    });
    const drifted = verdicts.filter((each) => each.drifted).length;
    const [page, status, drift] = [isModel ? "models" : "layers", statusOf(alarm, refused, verdicts), driftOf(verdict)];
    return { page, name, title: name, alarm, verdict, refused, members, drifted, status, drift };
  });
  return rows.sort((a, b) => urgency(a) - urgency(b));
}

/** Rows of one urgency stay in the order of their names, so that a refresh does not shuffle them. */
function urgency({ status, drift, drifted }) {
  const signs = [...URGENT.map((each) => each === status), drift === "drifted", drifted > 0 || drift === "source"];
  return [...signs, status !== "idle", true].indexOf(true);
}

export function found(rows, text, { model, status }) {
  const inModel = (row) => row.page === "models" && row.name === model;
  const all = rows.flatMap((row) => (text || inModel(row) ? [row, ...row.members] : [row]));
  return matching(status ? all.filter((row) => hasStatus(row, status)) : all, text, (row) => [row.name, row.title]);
}

export function whyEmpty(rows, text, { model, status }) {
  const others = found(rows, text, { model }).length;
  if (!others) return text ? `No layer, model or key has “${text}” in its name.` : "No layers.";
  const label = new Map(FILTERS).get(status) ?? status;
  const show = anchor(linkHere({ status: null }), `Show the ${format.count(others)} with another`);
  return [`No ${text ? "match" : "layer or model"} has the status ${label}. `, show, "."];
}

function title({ page, name, title, alarm, of }) {
  const size = alarm?.layers.length;
  const kinds = { model: `model of ${format.counted(size, "layer")}`, table: "keyed table" };
  const remark = of ? `${of.watches === "model" ? "layer" : "key"} of ${of.name}` : kinds[alarm.watches];
  return [anchor(link({ page, name }), title), html("small", {}, remark)];
}

function state({ alarm, status, refused }) {
  if (!alarm) return null;
  const remarks = [
    alarm.open > 1 && `${format.count(alarm.open)} open`,
    refused.length > 0 && refusedInBrief(refused),
    alarm.state === "paused" && `paused until ${format.moment(alarm.paused_until)}`,
    alarm.feeds.learning > 0 && status !== "learning" && `${format.counted(alarm.feeds.learning, "feed")} learning`,
    alarm.muted.length > 0 && `${format.counted(alarm.muted.length, "channel")} muted`,
  ];
  return [badge(status), html("small", {}, remarks.filter(Boolean).join(" · "))];
}

function drift({ page, name, verdict, drifted, drift }) {
  if (!verdict) return format.NOTHING;
  const worst = verdict.worst_channel;
  const source = (source) => anchor(link({ page, name, source }), sourceName(source));
  const where = [
    worst && verdict.drifted && [named(format.channelName(worst)), ` (${worst.reasons.join(", ")}) `],
    !worst && drifted > 0 && `${format.counted(drifted, "layer")} drifted `,
    verdict.drifted_sources.length > 0 && ["from ", some(verdict.drifted_sources, source)],
  ];
  return [badge(drift), html("small", {}, where)];
}

export const columns = (window) => [
  ["Name", title, "name"],
  ["Alarm", state],
  [`Drift over ${WINDOWS.get(window)}`, drift, "name"],
  ["Size", ({ verdict }) => verdict && gauge({ ...verdict, ...verdict.worst_channel }), "roomy"],
  ["Rows", ({ verdict }) => verdict && format.count(verdict.samples), "number wide"],
];
