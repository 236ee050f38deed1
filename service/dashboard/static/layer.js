// One layer: which channel has changed, how, by how much and since when.

import { chart } from "./chart.js";
import { baselineAdvice, diagnosis } from "./diagnosis.js";
import { distribution, distributionLegend } from "./distribution.js";
import { html, inUse, update } from "./dom.js";
import * as format from "./format.js";
import { heatLegend, heatMap } from "./heatmap.js";
import { layerLoader } from "./layer-data.js";
import { channelColumns, pinTable, snapshotTable, sourceTable, versionTable } from "./layer-tables.js";
import { channelNames, listing, matching } from "./listing.js";
import { pinKey, pinName, sourceName } from "./names.js";
import { anchor, card, chooser, finding, heading, named, pair, tile } from "./parts.js";
import { profile } from "./profile.js";
import { WINDOWS, link, linkHere } from "./route.js";
import { timeline, timelineLegend } from "./timeline.js";

export function layerPage(name) {
  const slot = (tag, classes = null) => html(tag, { class: classes });
  const go = (changes) => location.assign(linkHere(changes));
  const [top, verdict, tiles, advice] = [slot("div", "heading"), slot("div"), slot("dl", "tiles"), slot("div")];
  const source = chooser("Source", "All", (source) => go({ source, channel: null }));
  const pin = chooser("Pin", "The deciding one", (pin) => go({ pin, channel: null }));
  const scope = html("div", { class: "controls" }, source.element, pin.element);
  const plot = (label) => ({ title: slot("h2"), legend: slot("p", "legend"), ...chart(label) });
  const [shape, course] = [plot("Live distribution over the baseline"), plot("Running statistics and live traffic")];
  const [heat, weight, bias] = [plot("Drift by channel and time"), plot("Weight by channel"), plot("Bias by channel")];
  const framed = ({ title, legend, element }) => card(title, legend, element);
  const channels = listing({
    title: "Channels, over the whole window",
    noun: "channels",
    pageSize: 10,
    keyOf: (row) => row.index,
  });
  const [sources, pins, versions, snapshots] = Array.from({ length: 4 }, () => slot("div", "scrolls short"));
  const [parts, allVersions] = [pair(card("Sources", null, sources), card("Pins", null, pins)), slot("span")];
  const content = html(
    "div",
    { class: "stack" },
    [top, scope, verdict, tiles, pair(framed(shape), framed(course)), framed(heat), channels.element, parts, advice],
    pair(card("Latest versions", allVersions, versions), card("Snapshots", null, snapshots)),
    pair(framed(weight), framed(bias)),
  );

  function draw(plot, title, remark, legend, drawing) {
    update(plot.title, named(title), remark && html("small", {}, remark));
    update(plot.legend, legend);
    plot.show(drawing);
  }

  function show(view) {
    const { layer, channel, drift, everything, route, ranking } = view;
    const marked = (text, { drifted }) => (drifted ? `${text} (drifted)` : text);
    update(top, headline(view));
    source.show(
      everything.sources.map((each) => [each.source, marked(sourceName(each.source), each)]),
      route.source,
    );
    const pinChoices = everything.pins.length > 1 ? everything.pins : [];
    pin.show(
      pinChoices.map((each) => [pinKey(each), marked(pinName(pinKey(each)), each)]),
      route.pin,
    );
    scope.hidden = source.element.hidden && pin.element.hidden;
    update(verdict, finding(diagnosis(view)));
    update(tiles, summary(view));
    const followed = format.channelName(channel);
    draw(shape, followed, "% of rows", distributionLegend(view), (width) => distribution(view, width));
    draw(course, followed, "mean ± σ", timelineLegend(view), (width) => timeline(view, width));
    draw(heat, "Drift by channel", null, heatLegend(drift.threshold), (width) =>
      heatMap(view, width, (channel) => go({ channel })),
    );
    draw(weight, "Weight γ", null, null, (width) => profile(layer.weight, 1, view, width));
    draw(bias, "Bias β", null, null, (width) => profile(layer.bias, 0, view, width));
    channels.show({
      columns: channelColumns(view),
      find: (text) => matching(ranking, text, channelNames),
      rowClass: (row) => (row.index === channel.index ? "selected" : null),
    });
    parts.hidden = scope.hidden;
    update(sources, sourceTable(view));
    update(pins, pinTable(view));
    update(
      advice,
      drift.against === "statistics" &&
        card("This layer has no baseline", null, html("div", { class: "prose" }, baselineAdvice(view))),
    );
    update(allVersions, anchor(link({ page: "layers/versions", name }), "All versions"));
    if (!inUse(versions)) update(versions, versionTable(view));
    update(snapshots, snapshotTable(view));
  }

  const load = layerLoader(name, show);
  return async function refresh(route, signal) {
    await load(route, signal);
    return content;
  };
}

function headline({ layer: { name, config }, model, status, route }) {
  const trail = model ? [[link({ page: "models", name: model, source: route.source }), model]] : [];
  return heading(trail, name, status, [
    format.counted(config.num_features, "channel"),
    config.averaging === "ema" ? `momentum ${config.momentum}` : `${config.averaging} averaging`,
    config.scaling === "standard" ? "standard scaling" : `eps ${format.number(config.eps)}`,
    `threshold ${format.number(config.drift_threshold)} σ`,
    config.frozen && "frozen",
  ]);
}

/** The first three are all about the followed channel. */
function summary({ layer, drift, channel, change, route, pinned, pin, served }) {
  const inWindow = `in the last ${WINDOWS.get(route.window)}`;
  const because = (...reasons) => channel.drifted && reasons.some((reason) => change.reasons.includes(reason));
  const size =
    change.score === null
      ? "no values"
      : `mean ${format.shift(change.mean_shift)}, spread ${format.ratio(change.std_ratio)}`;
  const usual = change.baseline ? `${format.share(change.baseline.missing_rate)} in the baseline` : "no baseline";
  const age = change.since && `${format.ago(change.since)}${change.maybe_earlier ? " or earlier" : ""}`;
  const others = served - drift.samples;
  return [
    because("statistics") && !change.baseline
      ? tile("Gap to the statistics", format.score(change.score), "the traffic has not moved", true)
      : tile(
          change.since && !because("statistics") ? "Drift since it began" : "Drift",
          format.score(change.score),
          size,
          because("mean", "spread", "shape"),
        ),
    tile("Missing", format.share(change.live.missing_rate), usual, because("missing")),
    tile("Since", change.since ? format.moment(change.since) : format.NOTHING, age ?? "no change"),
    tile(
      "Rows",
      format.count(drift.samples),
      others > 0 ? `${inWindow}, and ${format.count(others)} under other pins` : inWindow,
    ),
    tile(
      "Version",
      format.count(drift.reference_version),
      pinned ? `pinned as ${pinName(pin)}; the latest is ${layer.version}` : `updated ${format.ago(layer.updated_at)}`,
      because("statistics"),
    ),
  ];
}
