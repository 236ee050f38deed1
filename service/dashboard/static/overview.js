// All layers under their models, the most urgent first.

import { get, list } from "./api.js";
import { bnserve } from "./commands.js";
import { html, update } from "./dom.js";
import * as format from "./format.js";
import { filtered, grouped } from "./groups.js";
import { listing } from "./listing.js";
import { sourceName } from "./names.js";
import { anchor, chooser, named, note, notice, paragraph, scoreBar, since, some, tile } from "./parts.js";
import { refusals, refusedInBrief } from "./refusals.js";
import { WINDOWS, amend, currentRoute, link, linkHere } from "./route.js";
import { STATUSES, badge } from "./status.js";

const MOST_MODELS_OFFERED = 500; // the search finds the others
const LAG_WORTH_SAYING = 5; // seconds
const KINDS = { input: "the input has changed", content: "other content" };

export function overviewPage() {
  const [tiles, lag] = [html("dl", { class: "tiles" }), note()];
  const filter = (key) => (value) => {
    amend({ [key]: value });
    rows.redraw();
  };
  const [model, status] = [chooser("Model", "All", filter("model")), chooser("Status", "All", filter("status"))];
  const controls = [model.element, status.element];
  const rows = listing({ title: "Models and layers", noun: "layers", pageSize: 50, keyOf: (row) => row.key, controls });
  const content = html("div", { class: "stack" }, html("h1", {}, "Overview"), tiles, lag, rows.element);
  const empty = notice(
    "No layers yet",
    paragraph("To watch a table lose a column and a camera go bad, run:"),
    bnserve("demo"),
    paragraph("Or create a layer through ", html("a", { href: "docs" }, "the API"), ". It will appear here."),
  );

  return async function refresh({ window }, signal) {
    const [layers, models, ranking, refused] = await Promise.all([
      list("layers", {}, signal),
      list("models", {}, signal),
      get("drift", { window }, signal),
      refusals("", currentRoute().window, signal),
    ]);
    signal.throwIfAborted();
    if (!layers.length) return empty;
    const [groups, route] = [grouped(layers, models, ranking, refused), currentRoute()];
    update(tiles, summary(groups, ranking, window));
    update(
      lag,
      ranking.age >= LAG_WORTH_SAYING &&
        `With so many busy layers, verdicts are up to ${Math.ceil(ranking.age)} s old.`,
    );
    model.show(
      models.slice(0, MOST_MODELS_OFFERED).map(({ name }) => [name, name]),
      route.model,
    );
    status.show(
      [...STATUSES].map(([key, { label }]) => [key, label]),
      route.status,
    );
    rows.show({
      columns: columns(window),
      find: (text) => filtered(groups, text, currentRoute()),
      rowClass: (row) => row.kind,
    });
    return content;
  };
}

function summary(groups, ranking, window) {
  const layers = groups.flatMap((group) => group.members ?? [group]);
  const models = groups.filter((group) => group.members);
  const having = (rows, status) => rows.filter((row) => row.status === status).length;
  const tally = (label, rows, noun) => {
    const others = [
      having(rows, "source") && `${format.count(having(rows, "source"))} with a bad source`,
      having(rows, "refused") && `${format.count(having(rows, "refused"))} refused`,
    ];
    const remark = [`of ${format.counted(rows.length, noun)}`, ...others.filter(Boolean)].join(" · ");
    return tile(label, format.count(having(rows, "drifted")), remark, having(rows, "drifted") > 0);
  };
  const scored = ranking.layers.filter((layer) => layer.score > 0 || layer.worst_channel.score !== null);
  const largest = scored.reduce((a, b) => (b.score > a.score ? b : a), scored[0]);
  return [
    tally("Drifted models", models, "model"),
    tally("Drifted layers", layers, "layer"),
    tile("Largest score", format.score(largest?.score ?? null), largest?.name ?? "no values"),
    tile("Layers with traffic", format.count(ranking.layers.length), `in the last ${WINDOWS.get(window)}`),
  ];
}

function title(row) {
  if (row.count) return anchor(linkHere({ model: row.name }), `${format.count(row.count)} more`);
  const size = row.members && html("small", {}, `model of ${format.counted(row.members.length, "layer")}`);
  return [
    anchor(link({ page: pageOf(row), name: row.name }), row.name),
    size,
    html("small", { class: "narrow" }, cause(row)),
  ];
}

const pageOf = (row) => (row.members ? "models" : "layers");

function cause(row) {
  const { verdict, status, name } = row;
  const source = (source) => anchor(link({ page: pageOf(row), name, source }), sourceName(source));
  const sources = verdict?.drifted_sources.length > 0 && ["from ", some(verdict.drifted_sources, source)];
  if (status === "refused") return row.refused ? refusedInBrief(row.refused) : "a layer’s batches are refused";
  if (status === "source" || !verdict) return sources;
  const drifted = row.members?.filter((member) => member.status === "drifted").length;
  const what = row.members
    ? verdict.drifted && (KINDS[verdict.kind] ?? `${format.counted(drifted, "layer")} drifted`)
    : [
        named(format.channelName(verdict.worst_channel)),
        verdict.drifted && ` (${verdict.worst_channel.reasons.join(", ")})`,
      ];
  const isTraffic = !verdict.worst_channel?.reasons.includes("statistics"); // bad statistics spoil every source
  return [what, isTraffic && sources && [", ", sources]];
}

/** A layer's score is that of the channel that its row names. A model's is the mean of its layers' medians. */
function score({ verdict, members, whole, status }) {
  if (!verdict || (members && !whole)) return null;
  return scoreBar(members ? verdict.score : verdict.worst_channel.score, status === "drifted");
}

const columns = (window) => [
  ["Name", title, "name"],
  ["Status", ({ status }) => status && badge(status)],
  ["Where", cause, "name roomy"],
  [`Drift over ${WINDOWS.get(window)}`, score],
  ["Since", ({ verdict }) => verdict?.since && since(verdict), "roomy"],
  ["Rows", ({ verdict, members }) => verdict && !members && format.count(verdict.samples), "number wide"],
  ["Channels", ({ layer }) => layer && format.count(layer.num_features), "number wide"],
  ["Version", ({ layer }) => layer && format.count(layer.version), "number wide"],
];
