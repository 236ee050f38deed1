// One model: its verdict, how deep the drift lies, and which source it comes from.

import { list, reader } from "./api.js";
import { bars } from "./bars.js";
import { chart } from "./chart.js";
import { html, update } from "./dom.js";
import * as format from "./format.js";
import { lastGoodTag } from "./last-good.js";
import { sourceTable } from "./layer-tables.js";
import { listing, matching } from "./listing.js";
import { layerLink, modelDiagnosis, typicalStart } from "./model-diagnosis.js";
import { sourceName } from "./names.js";
import {
  anchor,
  card,
  chooser,
  finding,
  heading,
  pair,
  placeholder,
  scoreBar,
  since,
  table,
  tile,
  when,
} from "./parts.js";
import { refusals, refusesTraffic } from "./refusals.js";
import { WINDOWS, link, linkHere } from "./route.js";
import { badge, statusOf, urgency } from "./status.js";

const KIND_COLUMN = ["Kind", ({ kind }) => kind ?? format.NOTHING, "roomy"];

export function modelPage(name) {
  const [top, verdict, tiles] = [html("div", { class: "heading" }), html("div"), html("dl", { class: "tiles" })];
  const source = chooser("Source", "All", (source) => location.assign(linkHere({ source })));
  const scope = html("div", { class: "controls" }, source.element);
  const [depthTitle, depth] = [html("h2"), chart("Drift by layer")];
  const [sources, snapshots] = [html("div", { class: "scrolls short" }), html("div", { class: "scrolls short" })];
  const layers = listing({ title: "Layers", noun: "layers", pageSize: 25, keyOf: (layer) => layer.name });
  const content = html(
    "div",
    { class: "stack" },
    [top, scope, verdict, tiles, card(depthTitle, null, depth.element)],
    pair(card("Sources", null, sources), card("Snapshots", null, snapshots)),
    layers.element,
  );

  return async function refresh(route, signal) {
    const view = await load(name, route, signal);
    signal.throwIfAborted();
    const { drift, everything, whole, status } = view;
    const facts = [format.counted(drift.layers.length, "layer"), whole ? "judged as a whole" : "judged layer by layer"];
    update(top, heading([], name, status, facts));
    source.show(
      everything.sources.map(({ source, drifted }) => [source, sourceName(source) + (drifted ? " (drifted)" : "")]),
      route.source,
    );
    scope.hidden = source.element.hidden;
    update(verdict, finding(modelDiagnosis(view)));
    update(tiles, summary(view));
    const axis = whole
      ? "each layer’s median channel in σ, from input to output"
      : "each layer’s median channel in σ, by name";
    update(depthTitle, whole ? "Drift by depth" : "Drift by layer", html("small", {}, axis));
    depth.show((width) => byDepth(view, width));
    update(sources, sourceTable(view, [KIND_COLUMN]));
    update(snapshots, snapshotTable(view));
    const inOrder = whole ? view.layers : view.layers.toSorted((a, b) => urgency(a.status) - urgency(b.status));
    layers.show({ columns: layerColumns(route), find: (text) => matching(inOrder, text, (layer) => [layer.name]) });
    return content;
  };
}

async function load(name, route, signal) {
  const [read, { window, source }] = [reader("models", name, signal), route];
  const [everything, own, { snapshots }, models, refused] = await Promise.all([
    read("/drift", { window }),
    source && read("/drift", { window, source }),
    read("/snapshots"),
    list("models", { prefix: name }, signal),
    refusals(name, route.window, signal),
  ]);
  const drift = own ?? everything;
  const layers = drift.layers.map((layer, index) => {
    const status = statusOf(layer, refusesTraffic(refused.get(layer.name)) && !everything.layers[index]?.samples);
    return { ...layer, depth: index + 1, status, refused: refused.get(layer.name) };
  });
  const whole = models.some((model) => model.name === name && model.whole);
  const status = !drift.drifted && layers.some((layer) => layer.status === "refused") ? "refused" : statusOf(drift);
  const goodTag = whole && (await lastGoodTag(layers, snapshots, { window, source }, signal));
  return { name, route, drift, everything, layers, snapshots, goodTag, whole, status };
}

function summary({ drift, layers, everything, route, whole }) {
  const start = drift.drifted ? typicalStart(layers) : null;
  const drifted = (parts) => parts.filter((part) => part.drifted).length;
  const of = (parts, noun) => [format.count(drifted(parts)), `of ${format.counted(parts.length, noun)}`];
  return [
    whole &&
      tile("Kind", drift.kind ?? format.NOTHING, `${format.score(drift.score)} in a typical channel`, drift.drifted),
    tile("Drifted layers", ...of(layers, "layer"), !whole && drift.drifted),
    tile("Drifted sources", ...of(everything.sources, "source"), drifted(everything.sources) > 0),
    tile("Since", start ? format.moment(start.since) : format.NOTHING, start ? since(start) : "no change"),
    tile("Rows", format.count(drift.samples), `in the last ${WINDOWS.get(route.window)}`),
  ];
}

function byDepth({ layers, drift, route }, width) {
  if (!drift.samples) return "No inference traffic in this window.";
  const describe = ({ first, last, peak }) => ({
    title: layers[peak].name,
    facts: {
      [first === last ? "Layer" : "Worst of layers"]: first === last ? first + 1 : `${first + 1}–${last + 1}`,
      Median: format.score(layers[peak].score),
      Rows: format.count(layers[peak].samples),
    },
    choose: () => location.assign(layerLink(layers[peak], route)),
  });
  const classOf = (first, last) => layers.slice(first, last + 1).some((layer) => layer.drifted) && "drifted";
  return bars(
    { values: layers.map((layer) => layer.score ?? 0), height: 200, firstLabel: 1, describe, classOf },
    width,
  );
}

const layerColumns = (route) => [
  ["#", (layer) => format.count(layer.depth), "number roomy"],
  ["Layer", (layer) => anchor(layerLink(layer, route), layer.name), "name"],
  ["Status", (layer) => badge(layer.status)],
  ["Reasons", (layer) => layer.reasons.join(", "), "roomy"],
  ["Median channel", (layer) => scoreBar(layer.score, layer.drifted)],
  ["Since", since, "wide"],
  ["Rows", (layer) => format.count(layer.samples), "number wide"],
];

function snapshotTable({ name, snapshots }) {
  if (!snapshots.length) return placeholder("No snapshots. bnserve snapshot NAME TAG --model keeps all its layers.");
  const columns = [
    ["Tag", ({ tag }) => anchor(link({ page: "models/snapshots", name, from: tag }), tag), "name"],
    ["Layers", ({ layers }) => format.count(layers), "number"],
    ["Tagged", (snapshot) => when(snapshot.tagged_at), "number"],
  ];
  return table(columns, snapshots);
}
