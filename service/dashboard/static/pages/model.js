// One whole model: its incidents and traffic, how deep its drift lies, and which source that comes from.

import { alarmSection } from "./alarm.js";
import { reader, unlessBlind } from "../api.js";
import { bars } from "../charts/bars.js";
import { plot } from "../charts/chart.js";
import { update } from "../dom.js";
import * as format from "../format.js";
import { sourceTable } from "./layer-tables.js";
import { listing, matching } from "../listing.js";
import { anchor, card, gauge, pair, placeholder, slot, stack, table, when } from "../parts.js";
import { link, linkHere } from "../route.js";
import { badge } from "../status.js";
import { historySteps, readDrift, trafficSection } from "./traffic.js";

const KINDS = {
  input: "The early layers have moved.",
  content: "Only the deep layers have moved.",
  statistics: "It begins at a layer whose statistics are wrong, so no source is to blame for that.",
};

const layerLink = ({ name }, { source, until }) => link({ page: "layers", name, source, until });

export function modelPage(name) {
  const [alarm, traffic, depth] = [alarmSection(name), trafficSection(), plot("Drift by layer")];
  const [sources, snapshots] = [slot("div", "scrolls short"), slot("div", "scrolls short")];
  const layers = listing({ title: "Layers", noun: "layers", pageSize: 25, keyOf: (layer) => layer.name });
  const lists = pair(card("Sources", null, sources), card("Snapshots", null, snapshots));
  const drifting = stack(traffic.element, depth.element, lists, layers.element);
  const content = stack(alarm.element, drifting);

  function showDrift(view) {
    const { drift, route, history, layer } = view;
    traffic.show({ ...view, ...historySteps(history, layer, route) }, `, at ${layer.name}`, KINDS[drift.kind]);
    const remark = "each layer’s median channel in σ, from input to output";
    depth.show({ title: "Drift by depth", remark }, (width) => byDepth(view, width));
    update(sources, sourceTable(view));
    update(snapshots, snapshotTable(name, view.snapshots));
    const rows = drift.layers.map((layer, index) => ({ ...layer, depth: index + 1 }));
    layers.show({ columns: layerColumns(view), rows: matching(rows, route.q, (layer) => [layer.name]) });
  }

  return async function refresh(route, signal) {
    const read = reader("models", name, signal);
    const { snapshots } = await read("/snapshots");
    const subject = await alarm
      .read(route, signal)
      .catch((error) => (error.status === 404 ? {} : Promise.reject(error)));
    if (subject.kind !== "model") {
      // Only a whole model has a state. The overview has those of the layers that merely share a prefix.
      signal.throwIfAborted();
      location.replace(subject.kind === "table" ? linkHere({ page: "layers" }) : link({ model: name }));
      return content;
    }
    const { window, until } = route;
    const readFirst = reader("layers", subject.layers[0], signal);
    const [reports, layer, history] = await Promise.all([
      readDrift(read, route, { source: route.source }),
      readFirst(""),
      readFirst("/history", { window, until, source: route.source }).catch(unlessBlind),
    ]);
    signal.throwIfAborted();
    const view = { subject, incidents: subject.incidents, ...reports, route, layer, history, snapshots };
    alarm.show(subject, route, []);
    drifting.hidden = !(view.drift && history);
    if (!drifting.hidden) showDrift(view);
    return content;
  };
}

function byDepth({ drift: { layers, samples }, route }, width) {
  if (!samples) return "No inference traffic in this window.";
  const describe = ({ first, last, peak }) => ({
    title: layers[peak].name,
    facts: {
      [first === last ? "Layer" : "Worst of layers"]: first === last ? first + 1 : `${first + 1}–${last + 1}`,
      Median: format.score(layers[peak].score),
      Rows: format.count(layers[peak].samples),
    },
    choose: () => location.assign(layerLink(layers[peak], route)),
  });
  const classOf = (first, last) => layers.slice(first, last + 1).some((layer) => layer.drifted) && "selected";
  const values = layers.map((layer) => layer.score ?? 0);
  return bars({ values, height: 200, firstLabel: 1, describe, classOf }, width);
}

const layerColumns = ({ route, subject: { states } }) => [
  ["#", (layer) => format.count(layer.depth), "number roomy fitted"],
  ["Layer", (layer) => anchor(layerLink(layer, route), layer.name), "name"],
  ["State", ({ name }) => Object.hasOwn(states.member, name) && badge(states.member[name])],
  ["Drift of the median channel", gauge],
  ["Rows", (layer) => format.count(layer.samples), "number wide"],
];

function snapshotTable(name, snapshots) {
  if (!snapshots.length) return placeholder("No snapshots. bnserve snapshot NAME TAG --model keeps all its layers.");
  const columns = [
    ["Tag", ({ tag }) => anchor(link({ page: "models/snapshots", name, from: tag }), tag), "name"],
    ["Layers", ({ layers }) => format.count(layers), "number"],
    ["Tagged", (snapshot) => when(snapshot.tagged_at), "number"],
  ];
  return table(columns, snapshots);
}
