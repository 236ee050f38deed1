// All layers, the most drifted first.

import { allLayers, get } from "./api.js";
import { html, update } from "./dom.js";
import * as format from "./format.js";
import { badge, listing, notice, scoreBar, tile, when } from "./parts.js";
import { WINDOWS, link } from "./route.js";

export function overviewPage() {
  const tiles = html("dl", { class: "tiles" });
  const list = listing({ title: "Ranked by drift", noun: "layers", pageSize: 50, nameOf: (layer) => layer.name });
  const content = html("div", { class: "stack" }, html("h1", {}, "Layers"), tiles, list.element);
  const empty = notice(
    "No layers yet",
    html("p", {}, "To watch live traffic and a feature that shifts, run:"),
    html("pre", {}, `bnserve demo --url ${new URL(".", location.href).href.slice(0, -1)}`),
    html("p", {}, "Or create a layer through ", html("a", { href: "docs" }, "the API"), ". It will appear here."),
  );

  return async function refresh(route, signal) {
    const [layers, ranking] = await Promise.all([allLayers(signal), get("drift", { window: route.window }, signal)]);
    signal.throwIfAborted();
    if (!layers.length) return empty;
    const rows = ranked(layers, ranking.layers);
    update(tiles, summary(rows, route));
    list.show(columns(route), rows);
    return content;
  };
}

function ranked(layers, ranking) {
  const drifts = new Map(ranking.map((drift, rank) => [drift.name, { ...drift, rank }]));
  const rank = (layer) => layer.drift?.rank ?? ranking.length;
  return layers.map((layer) => ({ ...layer, drift: drifts.get(layer.name) })).sort((a, b) => rank(a) - rank(b));
}

function summary(rows, route) {
  const served = rows.filter((layer) => layer.drift);
  const drifted = served.filter((layer) => layer.drift.drifted).length;
  const samples = served.reduce((sum, layer) => sum + layer.drift.samples, 0);
  const worst = served[0];
  return [
    tile("Layers", format.count(rows.length), `${format.count(served.length)} with traffic`),
    tile("Drifted", format.count(drifted), "beyond the threshold", drifted ? "alarming" : ""),
    tile("Worst drift", format.score(worst?.drift.score ?? null), worst?.name ?? "no inference traffic"),
    tile("Rows served", format.count(samples), `in the last ${WINDOWS.get(route.window)}`),
  ];
}

const since = (time, window) => [when(time), time && format.fillsWindow(time, window) && " or earlier"];

const columns = ({ window }) => [
  [
    "Layer",
    ({ name }) => html("a", { href: link({ layer: name, window }), "data-key": name, title: name }, name),
    "name",
  ],
  ["Status", ({ drift }) => badge(drift)],
  ["Drift", ({ drift }) => scoreBar(drift?.score ?? null, drift?.drifted)],
  ["Worst channel", ({ drift }) => (drift ? format.channelName(drift.worst_channel) : format.NOTHING), "name roomy"],
  ["Since", ({ drift }) => since(drift?.since, window), "roomy"],
  ["Rows", ({ drift }) => format.count(drift?.samples ?? 0), "number wide"],
  ["Channels", (layer) => format.count(layer.num_features), "number wide"],
  ["Version", (layer) => format.count(layer.version), "number wide"],
  ["Updated", (layer) => when(layer.updated_at), "number wide"],
];
