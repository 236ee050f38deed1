// The tables of a layer's page.

import { html } from "../dom.js";
import * as format from "../format.js";
import { pinKey, pinName, sourceName } from "../names.js";
import { anchor, gauge, named, placeholder, table, when } from "../parts.js";
import { link, linkHere } from "../route.js";
import { badge } from "../status.js";

export const DRIFT_COLUMNS = [
  ["Drift", gauge],
  ["Missing", (channel) => format.share(channel.missing_rate), "number roomy"],
  ["Mean shift", (channel) => format.shift(channel.mean_shift), "number wide"],
  ["Spread", (channel) => format.ratio(channel.std_ratio), "number wide"],
];

export function channelColumns({ drift, channel: followed, subject: { muted } }) {
  const serving = ({ serving: [mean, variance] }) => format.moments({ mean, var: variance });
  const title = (channel) => [
    anchor(linkHere({ channel: channel.index }), format.channelName(channel), channel.index === followed.index),
    (muted.includes(channel.index) || muted.includes(channel.name)) && html("small", {}, "muted"),
    html("small", { class: "unless-wide" }, `live ${format.moments(channel)}`),
    html("small", { class: "unless-wide" }, `serving ${serving(channel)}`),
  ];
  return [
    ["Channel", title, "name"],
    [`Differs from the ${drift.against} in`, ({ reasons }) => reasons.join(", ") || format.NOTHING, "name"],
    ...DRIFT_COLUMNS,
    ["Live mean ± σ", format.moments, "number wide"],
    ["Serving mean ± σ", serving, "number wide"],
  ];
}

export function keyColumns({ layer, incidents }) {
  const open = incidents.filter(({ end }) => !end).flatMap((incident) => incident.channels);
  return [
    ["Column", (column) => named(format.channelName(column)), "name"],
    ["In an open incident for", ({ index }) => open.find((each) => each.index === index)?.reasons.join(", "), "name"],
    ["Mean ± σ", ({ index }) => format.moments({ mean: layer.running_mean[index], var: layer.running_var[index] })],
    ["Values seen", ({ index }) => format.count(layer.count[index]), "number roomy"],
  ];
}

/** Sources or pins, the drifted first. `key` is their parameter in the URL. */
function partTable(heading, key, parts, keyOf, nameOf, { route, more = [] }) {
  const isChosen = (part) => keyOf(part) === route[key];
  const columns = [
    [
      heading,
      (part) => anchor(linkHere({ [key]: keyOf(part), channel: null }), nameOf(keyOf(part)), isChosen(part)),
      "name",
    ],
    ...more,
    ["Drift", gauge],
    ["Rows", (part) => format.count(part.samples), "number roomy"],
  ];
  const inOrder = parts.toSorted((a, b) => b.drifted - a.drifted || (keyOf(a) < keyOf(b) ? -1 : 1));
  return table(columns, inOrder, (part) => (isChosen(part) ? "selected" : null));
}

export function sourceTable({ everything: { sources }, route, subject: { states } }) {
  if (!sources.length) return placeholder("No traffic names its source. Callers do that with ?source=NAME.");
  const more = [["State", ({ source }) => Object.hasOwn(states.source, source) && badge(states.source[source])]];
  return partTable("Source", "source", sources, (part) => part.source, sourceName, { route, more });
}

export function pinTable({ everything: { pins }, route }) {
  if (!pins.length) return placeholder("No inference traffic in this window.");
  return partTable("Pin", "pin", pins, pinKey, pinName, { route });
}

const open = (name, to, text) => anchor(link({ page: "layers/versions", name, to }), text);

export const ORIGIN_COLUMNS = [
  ["Kind", format.operation],
  ["By", ({ by }) => named(by ?? format.NOTHING), "name brief roomy"],
  ["Batch shift", (version) => format.score(version.batch_shift), "number"],
  ["Made", (version) => when(version.updated_at), "number roomy"],
];

export const versionTable = ({ layer, versions }) =>
  table([["Version", ({ version }) => open(layer.name, version, String(version))], ...ORIGIN_COLUMNS], versions);

export const snapshotTable = ({ layer, snapshots }) =>
  tagTable(snapshots, ["Tag", ({ tag }) => open(layer.name, tag, tag), "name"]);

/** A layer's snapshots, newest version first, between the caller's columns. */
export function tagTable(snapshots, first, more = [], rowClass = undefined) {
  if (!snapshots.length) return placeholder("No snapshots. bnserve snapshot NAME TAG keeps a version.");
  const columns = [
    first,
    ["Version", ({ version }) => String(version), "number"],
    ["Tagged", (snapshot) => when(snapshot.tagged_at), "number"],
    ...more,
  ];
  const inOrder = snapshots.toSorted((a, b) => b.version - a.version);
  return table(columns, inOrder, rowClass);
}
