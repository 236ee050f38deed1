// One layer: its incidents and traffic, its keys, its drift and its versions.

import { alarmSection } from "./alarm.js";
import { reader } from "../api.js";
import { plot } from "../charts/chart.js";
import { update } from "../dom.js";
import * as format from "../format.js";
import { driftSection } from "./layer-drift.js";
import { keyColumns, snapshotTable, versionTable } from "./layer-tables.js";
import { listing, matching } from "../listing.js";
import { anchor, card, pair, slot, stack } from "../parts.js";
import { profile } from "../charts/profile.js";
import { link, linkHere } from "../route.js";
import { readDrift } from "./traffic.js";

const VERSIONS_SHOWN = 6;

export function layerPage(name) {
  const [alarm, drift, allVersions] = [alarmSection(name), driftSection(), slot("span")];
  const columns = listing({ title: "Columns", noun: "columns", pageSize: 10, keyOf: ({ index }) => index });
  const [versions, snapshots] = [slot("div", "scrolls short"), slot("div", "scrolls short")];
  const [weight, bias] = [plot("Weight by channel"), plot("Bias by channel")];
  const content = stack(
    [alarm.element, columns.element, drift.element],
    pair(card("Latest versions", allVersions, versions), card("Snapshots", null, snapshots)),
    pair(weight.element, bias.element),
  );
  let layer = null; // a wide one is large, so it is read again only when it has a new version

  async function load(route, signal) {
    const read = reader("layers", name, signal);
    const subject = await alarm.read(route, signal);
    if (subject.kind === "model" && !subject.layers.includes(name)) return null;
    const [{ versions }, { snapshots }, reports] = await Promise.all([
      read("/versions", { limit: VERSIONS_SHOWN }),
      read("/snapshots"),
      readDrift(read, route, { source: route.source, pinned_to: route.pin }),
    ]);
    const latest = versions[0].version;
    if (layer?.version !== latest) layer = await read("", { min_version: latest }); // another worker may answer
    const view = { subject, incidents: subject.incidents, ...reports, route, layer, versions, snapshots };
    return { ...view, ...(await drift.load(read, view)) };
  }

  return async function refresh(route, signal) {
    const view = await load(route, signal);
    signal.throwIfAborted();
    if (!view) {
      location.replace(linkHere({ page: "models" }));
      return content;
    }
    alarm.show(view.subject, route, facts(layer.config));
    const isOnlyAKey = view.subject.kind === "key" && !view.everything?.samples; // its rows are its table's traffic
    const rows = () => layer.running_mean.map((_, index) => ({ index, name: layer.config.feature_names?.[index] }));
    columns.element.hidden = !isOnlyAKey;
    if (isOnlyAKey) columns.show({ columns: keyColumns(view), rows: matching(rows(), route.q, format.channelNames) });
    drift.element.hidden = isOnlyAKey || !view.history;
    if (!drift.element.hidden) drift.show(view);
    update(allVersions, anchor(link({ page: "layers/versions", name }), "All versions"));
    update(versions, versionTable(view));
    update(snapshots, snapshotTable(view));
    weight.show({ title: "Weight γ" }, (width) => profile(layer.weight, 1, view, width));
    bias.show({ title: "Bias β" }, (width) => profile(layer.bias, 0, view, width));
    return content;
  };
}

const facts = (config) => [
  format.counted(config.num_features, "channel"),
  config.averaging === "ema" ? `momentum ${config.momentum}` : `${config.averaging} averaging`,
  config.scaling === "standard" ? "standard scaling" : `eps ${format.number(config.eps)}`,
  config.frozen && "frozen",
];
