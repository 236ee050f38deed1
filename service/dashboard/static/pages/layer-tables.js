// The tables of a layer's page.

import { runningOf } from "../difference.js";
import { html } from "../dom.js";
import * as format from "../format.js";
import { pinKey, pinName, sourceName } from "../names.js";
import { anchor, gauge, named, placeholder, table, when } from "../parts.js";
import { link, linkHere } from "../route.js";
import { badge, driftOf } from "../status.js";

export const DRIFT_COLUMNS = [
  ["Drift", gauge],
  ["Missing", (channel) => format.share(channel.missing_rate), "number roomy"],
  ["Mean shift", (channel) => format.shift(channel.mean_shift), "number wide"],
  ["Spread", (channel) => format.ratio(channel.std_ratio), "number wide"],
];

export function channelColumns({ layer, drift: { threshold, samples }, pinned, channel: followed, muted }) {
  const running = ({ index }) => runningOf(layer, index);
  const title = (channel) => [
    anchor(linkHere({ channel: channel.index }), format.channelName(channel), channel.index === followed.index),
    (muted.includes(channel.index) || muted.includes(channel.name)) && html("small", {}, "muted"),
    html("small", { class: "unless-wide" }, `live ${format.moments(channel)}`),
    html("small", { class: "unless-wide" }, `running ${running(channel)}`),
  ];
  const verdict = (channel) => [
    badge(driftOf({ ...channel, threshold, samples })),
    html("small", {}, channel.reasons.join(", ")),
  ];
  return [
    ["Channel", title, "name"],
    ["Status", verdict],
    ...DRIFT_COLUMNS,
    ["Live mean ± σ", format.moments, "number wide"],
    [pinned ? "Latest version’s mean ± σ" : "Running mean ± σ", running, "number wide"],
  ];
}

/** Sources or pins, the drifted first. `key` is their parameter in the URL. */
function partTable(heading, key, parts, keyOf, nameOf, { route, threshold, more = [] }) {
  const isChosen = (part) => keyOf(part) === route[key];
  const columns = [
    [
      heading,
      (part) => anchor(linkHere({ [key]: keyOf(part), channel: null }), nameOf(keyOf(part)), isChosen(part)),
      "name",
    ],
    ["Status", (part) => badge(driftOf({ ...part, threshold }))],
    ...more,
    ["Mean and spread", gauge],
    ["Rows", (part) => format.count(part.samples), "number roomy"],
  ];
  const inOrder = parts.toSorted((a, b) => b.drifted - a.drifted || (keyOf(a) < keyOf(b) ? -1 : 1));
  return table(columns, inOrder, (part) => (isChosen(part) ? "selected" : null));
}

export function sourceTable({ everything: { sources, threshold }, route }, more = []) {
  if (!sources.length) return placeholder("No traffic names its source. Callers do that with ?source=NAME.");
  return partTable("Source", "source", sources, (part) => part.source, sourceName, { route, threshold, more });
}

export function pinTable({ everything: { pins, threshold }, route }) {
  if (!pins.length) return placeholder("No inference traffic in this window.");
  return partTable("Pin", "pin", pins, pinKey, pinName, { route, threshold });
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
