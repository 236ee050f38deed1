// A layer's traffic over a window, and how far it has drifted from the baseline.

import { unlessBlind } from "../api.js";
import { plot } from "../charts/chart.js";
import { distribution, distributionLegend } from "../charts/distribution.js";
import { update } from "../dom.js";
import * as format from "../format.js";
import { heatLegend, heatMap } from "../charts/heatmap.js";
import { channelColumns, pinTable, sourceTable } from "./layer-tables.js";
import { listing, matching } from "../listing.js";
import { anchor, callout, card, named, pair, slot, stack } from "../parts.js";
import { amend, link, linkHere } from "../route.js";
import { timeline, timelineLegend } from "../charts/timeline.js";
import { historySteps, trafficSection } from "./traffic.js";

const worstFirst = (a, b) => b.strength - a.strength || (b.score ?? -1) - (a.score ?? -1);

/** `load` reads the history of the channel to follow, and `show` takes the page's view with that. */
export function driftSection() {
  const [traffic, wrongChannel] = [trafficSection(), slot()];
  const heat = plot("Drift by channel and time");
  const [shape, course] = [plot("Live distribution over the baseline"), plot("Running statistics and live traffic")];
  const channels = listing({ title: "Channels", noun: "channels", pageSize: 10, keyOf: (row) => row.index });
  const [sources, pins] = [slot("div", "scrolls short"), slot("div", "scrolls short")];
  const parts = pair(card("Sources", null, sources), card("Pins", null, pins));

  /** Unless the address names a channel, it is that of an incident in the time shown, or else the worst there. */
  function follow({ route, layer, incidents, drift }) {
    const to = route.until ? route.until * 1000 : Date.now();
    const isShown = ({ start, end }) => Date.parse(start) <= to && (!end || Date.parse(end) > to - route.window * 1000);
    const channels = incidents.filter((each) => isShown(each) && !each.delivery).flatMap((each) => each.channels);
    const troubled = channels.find((each) => each.layer === layer.name && each.index < drift.channels.length);
    return drift.channels[route.channel] ?? drift.channels[(troubled ?? drift.worst_channel).index];
  }

  async function load(read, view) {
    const { drift, layer, route } = view;
    if (!drift) return {};
    const channel = follow(view);
    const query = { window: route.window, until: route.until, source: route.source, pinned_to: route.pin };
    const history = await read("/history", { ...query, channels: channel.index }).catch(unlessBlind);
    if (!history) return {};
    const pinned = drift.pins.some(({ version }) => version === drift.reference_version);
    const ranking = drift.channels.toSorted(worstFirst);
    return { channel, history, ranking, pinned, ...historySteps(history, layer, route) };
  }

  function show(view) {
    const { channel, drift, everything, route, ranking, history } = view;
    if (route.channel === null && drift.samples) amend({ channel: channel.index }); // so a link shows the same one
    traffic.show(view, route.pin && ", of this pin", betterVersion(view));
    update(wrongChannel, ![null, channel.index].includes(route.channel) && noSuchChannel(view));
    const [title, sides] = [format.channelName(channel), sidesOf(history.explanation)];
    shape.show({ title, remark: periodOf(history.explanation), legend: distributionLegend(sides) }, (width) =>
      drift.samples ? distribution(sides, width) : "No inference traffic in this window.",
    );
    course.show({ title, remark: "mean ± σ", legend: timelineLegend(view) }, (width) => timeline(view, width));
    heat.show({ title: "Drift by channel", legend: heatLegend() }, (width) =>
      heatMap(view, width, (channel) => location.assign(linkHere({ channel }))),
    );
    channels.show({
      columns: channelColumns(view),
      rows: matching(ranking, route.q, format.channelNames),
      rowClass: (row) => (row.index === channel.index ? "selected" : null),
    });
    parts.hidden = !everything.sources.length && everything.pins.length < 2;
    update(sources, sourceTable(view));
    update(pins, pinTable(view));
  }

  const charts = [pair(shape.element, course.element), heat.element];
  const element = stack(traffic.element, wrongChannel, charts, channels.element, parts);
  return { element, load, show };
}

const noSuchChannel = ({ route, drift, channel }) =>
  callout(
    "warning",
    `There is no channel ${route.channel}: they run from 0 to ${drift.channels.length - 1}. The charts show `,
    [named(format.channelName(channel)), "."],
  );

/** Without a baseline, the statistics stand in for it. */
const sidesOf = ({ baseline, statistics, live }) => [
  { missing_rate: null, ...(baseline ?? statistics), name: baseline ? "Baseline" : "Statistics", kind: "baseline" },
  { ...live, name: "Live", kind: "live" },
];

/** The server gives the values of a channel's latest change, or else those of the whole window. */
function periodOf({ since, until, reasons }) {
  if (!since || reasons.includes("statistics")) return "its values in this window";
  return `its values ${until ? format.span([since, until]) : `since ${format.moment(since)}`}`;
}

function betterVersion({ drift, layer, history }) {
  const good = history.explanation.last_good;
  const versions = link({
    page: "layers/versions",
    name: layer.name,
    from: good?.version,
    to: drift.reference_version,
  });
  return good && [`Version ${good.version} fitted better. `, anchor(versions, "Compare the two versions"), "."];
}
