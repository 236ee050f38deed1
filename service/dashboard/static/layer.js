// One layer: which channel has shifted, by how much and since when.

import { get } from "./api.js";
import { chart } from "./chart.js";
import { html, update } from "./dom.js";
import * as format from "./format.js";
import { heatLegend, heatMap } from "./heatmap.js";
import { badge, card, listing, notice, scoreBar, table, tile, when } from "./parts.js";
import { profile } from "./profile.js";
import { WINDOWS, link } from "./route.js";
import { timeline, timelineLegend } from "./timeline.js";

const VERSIONS_SHOWN = 6;

export function layerPage(name) {
  const heading = html("div", { class: "heading" });
  const tiles = html("dl", { class: "tiles" });
  const [timelineTitle, timelineKey, heatKey] = [
    html("h2"),
    html("p", { class: "legend" }),
    html("p", { class: "legend" }),
  ];
  const [statistics, heat] = [chart("Running statistics and live traffic"), chart("Drift by channel and time")];
  const [weight, bias] = [chart("Weight by channel"), chart("Bias by channel")];
  const channels = listing({ title: "Worst channels", noun: "channels", pageSize: 10, nameOf: format.channelName });
  const [versions, snapshots] = [html("div", { class: "scrolls" }), html("div", { class: "scrolls short" })];
  const pair = (...cards) => html("div", { class: "pair" }, cards);
  const content = html(
    "div",
    { class: "stack" },
    heading,
    tiles,
    pair(card(timelineTitle, timelineKey, statistics.element), card("Drift by channel", heatKey, heat.element)),
    channels.element,
    pair(card("Weight γ", null, weight.element), card("Bias β", null, bias.element)),
    pair(card("Latest versions", null, versions), card("Snapshots", null, snapshots)),
  );
  const missing = notice(
    "No such layer",
    html("p", {}, `There is no layer “${name}”. `, html("a", { href: "#/" }, "See all layers.")),
  );
  let followed = null;

  async function load(route, signal) {
    const read = (part, query) => get(`layers/${encodeURIComponent(name)}${part}`, query, signal);
    const layer = await read("", {});
    const fresh = { min_version: layer.version }; // another worker may answer the next request
    const drift = await read("/drift", { ...fresh, window: route.window });
    const ranking = drift.channels.toSorted((a, b) => b.drifted - a.drifted || (b.score ?? -1) - (a.score ?? -1));
    // Among steady channels the worst is chance, and following it would make the chart jump.
    if (!drift.channels[followed] || (drift.drifted && !drift.channels[followed].drifted)) followed = ranking[0].index;
    const channel = drift.channels[route.channel] ?? drift.channels[followed];
    const [history, { versions }, { snapshots }] = await Promise.all([
      read("/history", { ...fresh, window: route.window, channels: channel.index }),
      read("/versions", { ...fresh, limit: VERSIONS_SHOWN }),
      read("/snapshots", fresh),
    ]);
    signal.throwIfAborted();
    const pinned = drift.reference_version < layer.version;
    return { route, layer, drift, ranking, channel, history, versions, snapshots, pinned };
  }

  function show(view) {
    const { layer, channel, route } = view;
    update(heading, headline(view));
    update(tiles, summary(view));
    update(timelineTitle, html("bdi", {}, format.channelName(channel)), html("small", {}, "mean ± σ"));
    update(timelineKey, timelineLegend(view));
    update(heatKey, heatLegend(layer.config.drift_threshold));
    statistics.show((width) => timeline(view, width));
    heat.show((width) => heatMap(view, width, (index) => location.assign(link({ ...route, channel: index }))));
    channels.show(channelColumns(view), view.ranking, (row) => (row === channel ? "selected" : null));
    weight.show((width) => profile(layer.weight, 1, view, width));
    bias.show((width) => profile(layer.bias, 0, view, width));
    update(versions, versionTable(view));
    update(snapshots, snapshotTable(view));
  }

  return async function refresh(route, signal) {
    try {
      show(await load(route, signal));
      return content;
    } catch (error) {
      if (["layer_not_found", "route_not_found", "invalid_name"].includes(error.code)) return missing;
      throw error;
    }
  };
}

function headline({ layer: { name, config }, drift, route }) {
  const facts = [
    `${format.count(config.num_features)} ${config.num_features === 1 ? "channel" : "channels"}`,
    config.averaging === "ema" ? `momentum ${config.momentum}` : `${config.averaging} averaging`,
    `eps ${format.number(config.eps)}`,
    config.frozen && "frozen",
  ];
  return [
    html("a", { class: "quiet", href: link({ window: route.window }) }, "Layers /"),
    html("h1", {}, name),
    badge(drift),
    html("p", {}, facts.filter(Boolean).join(" · ")),
  ];
}

function summary({ layer, drift, ranking: [worst], route, pinned }) {
  const threshold = `threshold ${format.number(layer.config.drift_threshold)} σ`;
  const earlier = format.fillsWindow(drift.since, route.window);
  const unseen = worst.reasons.filter((reason) => reason !== "mean" && reason !== "spread"); // by the two numbers
  const numbers = () => `mean ${format.shift(worst.mean_shift)}, spread ${format.ratio(worst.std_ratio)}`;
  const departure = [...(worst.score === null ? [] : [numbers()]), ...unseen].join(", ");
  const version = pinned
    ? `traffic is pinned to ${drift.reference_version}`
    : `updated ${format.ago(layer.updated_at)}`;
  return [
    tile("Drift", format.score(drift.score), threshold, drift.drifted ? "alarming" : ""),
    worst.score === null && !worst.drifted
      ? tile("Worst channel", format.NOTHING, "no inference traffic", "double")
      : tile("Worst channel", format.channelName(worst), departure, "double"),
    drift.since
      ? tile("Shifted since", format.clock(drift.since), earlier ? "or before this window" : format.ago(drift.since))
      : tile("Shifted since", format.NOTHING, "no shift"),
    tile("Rows served", format.count(drift.samples), `in the last ${WINDOWS.get(route.window)}`),
    tile("Version", format.count(layer.version), version),
  ];
}

function channelColumns({ layer, route, pinned, channel: selected }) {
  const threshold = layer.config.drift_threshold;
  const select = (channel) => {
    const name = format.channelName(channel);
    const href = link({ ...route, channel: channel.index });
    return html("a", { href, title: name, "data-key": channel.index, "aria-current": channel === selected }, name);
  };
  const running = ({ index }) => format.meanAndSigma(layer.running_mean[index], Math.sqrt(layer.running_var[index]));
  return [
    ["Channel", select, "name"],
    ["Status", (channel) => badge({ ...channel, threshold, samples: channel.score !== null || channel.drifted })],
    ["Drift", (channel) => scoreBar(channel.score, channel.drifted)],
    ["Mean shift", (channel) => format.shift(channel.mean_shift), "number roomy"],
    ["Spread", (channel) => format.ratio(channel.std_ratio), "number roomy"],
    ["Live mean ± σ", (channel) => format.meanAndSigma(channel.mean, Math.sqrt(channel.var)), "number wide"],
    [pinned ? "Latest version’s mean ± σ" : "Running mean ± σ", running, "number wide"],
  ];
}

function versionTable({ versions }) {
  const columns = [
    ["Version", ({ version }) => format.count(version)],
    ["Batches", (version) => format.count(version.num_batches_tracked), "number"],
    ["Batch shift", (version) => format.score(version.batch_shift), "number"],
    ["Made", (version) => when(version.updated_at), "number"],
  ];
  return table(columns, versions);
}

function snapshotTable({ snapshots }) {
  if (!snapshots.length)
    return html("p", { class: "placeholder" }, "No snapshots. bnserve snapshot NAME TAG keeps a version.");
  const columns = [
    ["Tag", ({ tag }) => tag, "name"],
    ["Version", ({ version }) => format.count(version), "number"],
    ["Tagged", (snapshot) => when(snapshot.tagged_at), "number"],
  ];
  return table(
    columns,
    snapshots.toSorted((a, b) => b.version - a.version),
  );
}
