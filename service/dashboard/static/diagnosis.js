// A layer's trouble in plain words: what broke, where, since when, and what to do.

import { apiKey } from "./api.js";
import { baselineFromTraffic, bnserve, rollBack } from "./commands.js";
import * as format from "./format.js";
import { pinKey, pinName, sourceName } from "./names.js";
import { anchor, named, note, paragraph, some } from "./parts.js";
import { refusedInFull } from "./refusals.js";
import { WINDOWS, link, linkHere } from "./route.js";

const STUCK_BELOW = 1e-4; // a changed unit can narrow a channel a thousand times
const SUSPECTS = {
  missing: "a broken join or a renamed field",
  mean: "a changed unit or swapped columns",
  spread: "a changed unit or a stuck value",
  shape: "a leaked default, clipping or a second population",
};

export function diagnosis(view) {
  const { drift, change, refused } = view;
  if (!drift.samples) return silence(view);
  const tell = change.reasons.includes("statistics") ? badStatistics : change.reasons.length ? badTraffic : calm;
  const found = tell(view);
  return { ...found, story: [found.story, elsewhere(view), refused && note(refusedInFull(refused))] };
}

export const baselineAdvice = ({ layer, route }) => [
  paragraph(
    "Without one, only means and variances count. A change of shape or a rise in missing values goes unseen. ",
    "Take a baseline from a file of normal rows:",
  ),
  bnserve("baseline", layer.name, "FILE"),
  paragraph(`Or, if the traffic of the last ${WINDOWS.get(route.window)} was normal, from that:`),
  baselineFromTraffic(layer.name, route.window),
];

function silence({ route, refused, status }) {
  const whose = [route.source && ` from ${sourceName(route.source)}`, route.pin && ` (${pinName(route.pin)})`];
  const nothing = paragraph("No rows were served", whose, ` in the last ${WINDOWS.get(route.window)}.`);
  if (status !== "refused")
    return { status, title: "No traffic", story: [nothing, refused && note(refusedInFull(refused))] };
  return {
    status,
    title: "Batches are refused",
    story: [nothing, paragraph(refusedInFull(refused))],
    advice: paragraph("Read the error that the caller gets. It names the cause, and the place in the batch."),
  };
}

function calm({ channel, change, status, drift, route }) {
  const name = () => named(format.channelName(channel)); // a node can stand in only one place
  const usual = change.baseline
    ? `the baseline ${format.moments(change.baseline)}`
    : `the statistics ${format.moments(change.statistics)}`;
  const numbers =
    change.live.mean === null
      ? paragraph(name(), ` had no value in ${format.counted(change.samples, "row")}.`)
      : paragraph(
          name(),
          ` has ${format.moments(change.live)} over the last ${WINDOWS.get(route.window)}, and ${usual}.`,
        );
  const doubt =
    channel.score > drift.threshold &&
    paragraph("That is past the threshold, but few rows or an outlier could explain it.");
  const titles = {
    drifted: [name(), " has not drifted, but others have"],
    source: "A source has drifted, but not the layer as a whole",
  };
  return { status, title: titles[status] ?? "Nothing has drifted", story: [numbers, doubt] };
}

function badStatistics({ layer, channel, change, spoiler, snapshots, pinned, pin }) {
  const { live, statistics, last_good: good } = change;
  const now = `${format.moments(statistics)} in version ${statistics.version}, which serves it`;
  const story = [
    paragraph(
      `The traffic is as it was, at ${format.moments(live)}. The running mean ± σ is ${now}`,
      good ? `, and was ${format.moments(good)} in version ${good.version}.` : ".",
    ),
    paragraph(began(change), spoiler && ` The first bad version is ${spoiler.version} (${format.origin(spoiler)}).`),
  ];
  const title = ["The statistics of ", named(format.channelName(channel)), " have moved, not its traffic"];
  const versions = (range) => link({ page: "layers/versions", name: layer.name, ...range });
  if (!good) {
    const advice = paragraph(
      "No version that fits was found. Look among the ",
      anchor(versions({}), "versions"),
      ", or fit the layer again.",
    );
    return { status: "drifted", title, story, advice };
  }
  const target = snapshots.find(({ version }) => version === good.version)?.tag ?? good.version; // a tag cannot expire
  const tag = pinned && snapshots.some(({ tag }) => tag === pin) ? pin : null;
  const compare = anchor(versions({ from: good.version, to: statistics.version }), "Compare the two versions");
  const advice =
    pinned && !tag
      ? paragraph(
          `Callers ask for version ${statistics.version} by number. Point them at version ${good.version}. `,
          compare,
          ".",
        )
      : [
          paragraph(
            tag ? `Move the tag ${tag} back` : "Stop what wrote it, and roll back",
            ` to version ${good.version}. `,
            compare,
            ".",
          ),
          rollBack(layer.name, target, tag),
          apiKey.get() && paragraph("That needs a key with the scope admin in BN_API_KEY."),
        ];
  return { status: "drifted", title, story, advice };
}

function badTraffic({ layer, channel, change, route }) {
  const reasons = ["missing", "mean", "spread", "shape"].filter((reason) => change.reasons.includes(reason));
  const undecided = !change.baseline && change.maybe_earlier && reasons[0] !== "missing";
  const story = [
    paragraph(reasons.map((reason) => `${SENTENCES[reason](change)} `)),
    paragraph(
      began(change),
      ` The figures are of ${format.counted(change.samples, "row")} ${change.until ? "in between" : "since then"}.`,
    ),
    isDamped(change) && paragraph("The scores on this page add ε to each variance, so they show less of a change."),
    undecided && paragraph("Without a baseline or earlier traffic, nothing tells which of the two has moved."),
    !channel.drifted && paragraph(`Over the whole ${WINDOWS.get(route.window)}, that is too little for an alarm.`),
  ];
  const advice = change.until
    ? paragraph("Nothing, if that was your fix. The alarm ends when those rows leave the window.")
    : [
        paragraph(
          `Find what changed upstream at that time, such as ${SUSPECTS[reasons[0]]}. `,
          "If the change is real and here to stay, take a new baseline:",
        ),
        bnserve("baseline", layer.name, "FILE"),
      ];
  const what = undecided ? "does not fit the statistics" : verb(reasons[0], change);
  const title = [named(format.channelName(channel)), change.until ? " had drifted, and is back to normal" : ` ${what}`];
  return { status: channel.drifted ? "drifted" : "unconfirmed", title, story, advice };
}

function verb(reason, change) {
  const [{ live, baseline, mean_shift, std_ratio }, [, usual]] = [change, usually(change)];
  if (reason === "missing" && live.missing_rate === 1) return "has gone missing";
  if (reason === "missing")
    return `is missing ${live.missing_rate > (baseline?.missing_rate ?? 0) ? "more" : "less"} often`;
  if (sigma(live) < STUCK_BELOW * sigma(usual)) return "is stuck";
  if (reason === "mean") return mean_shift < 0 ? "has fallen" : "has risen";
  if (reason === "spread") return std_ratio < 1 ? "has narrowed" : "has widened";
  return "has changed shape";
}

const usually = ({ baseline, statistics }) =>
  baseline ? ["the baseline’s", baseline] : ["the statistics’", statistics];
const sigma = (values) => Math.sqrt(values.var);

/** Whether ε sets the server's figures visibly apart from those that a sentence gives in the channel's own σ. */
function isDamped(change) {
  const [{ live, reasons, mean_shift, std_ratio }, [, usual]] = [change, usually(change)];
  const differs = (reason, served, size) =>
    reasons.includes(reason) && Math.abs(size / sigma(usual) - served) > 0.02 * Math.max(1, Math.abs(served));
  return (
    sigma(usual) > 0 &&
    (differs("mean", mean_shift, live.mean - usual.mean) || differs("spread", std_ratio, sigma(live)))
  );
}

const SENTENCES = {
  missing: ({ live, baseline }) =>
    `${format.share(live.missing_rate)} of its values are missing` +
    (baseline ? `, against ${format.share(baseline.missing_rate)} in the baseline.` : "."),
  mean(change) {
    const [[whose, usual], { live, mean_shift }] = [usually(change), change];
    const [now, then] = [live.mean, usual.mean].map((mean) => format.meanAndSigma(mean, sigma(usual)).split(" ±")[0]);
    const gap = sigma(usual) ? `${format.score(Math.abs(live.mean - usual.mean) / sigma(usual))} ` : "";
    return `Its mean is ${now}, which is ${gap}${mean_shift < 0 ? "below" : "above"} ${whose} ${then}.`;
  },
  spread(change) {
    const [[whose, usual], now] = [usually(change), sigma(change.live)];
    const ratio = sigma(usual) ? `or ${format.ratio(now / sigma(usual))}` : "against";
    return `Its σ is ${format.number(now)}, ${ratio} ${whose} ${format.number(sigma(usual))}.`;
  },
  shape: ({ distance }) => `Its distribution differs from the baseline’s by ${distance.toFixed(2)}, on a scale to 1.`,
};

function began({ since, at_latest, until, maybe_earlier, first_recorded, failure }) {
  const start = `${format.moment(since)} (${format.ago(since)})`;
  const end = until ? ` It ended at ${format.moment(until)}.` : "";
  const isVague = Date.parse(at_latest) - Date.parse(since) > 2000;
  if (!maybe_earlier && isVague)
    return `It began between ${format.moment(since)} and ${format.moment(at_latest)}.${end}`;
  if (!maybe_earlier) return `It began at ${start}.${end}`;
  if (first_recorded) return `It has been so since the first recorded traffic, at ${start}.${end}`;
  return `It began at ${start} or earlier${failure ? `; looking back failed: ${failure}` : ""}.${end}`;
}

/** The other channels, sources and pins that are drifted. */
function elsewhere({ ranking, channel, everything, route, pin, change }) {
  const others = ranking.filter((other) => other.drifted && other !== channel);
  const isSpoilt = ({ reasons }) => reasons.includes("statistics");
  const toChannel = (other) => anchor(linkHere({ channel: other.index }), format.channelName(other));
  const isTraffic = !change.reasons.includes("statistics"); // bad statistics spoil every source
  const sources = everything.sources.filter(({ source, drifted }) => isTraffic && drifted && source !== route.source);
  const pins = everything.pins.filter((other) => other.drifted && pinKey(other) !== pin && everything.pins.length > 1);
  const line = (label, items, show) => items.length > 0 && paragraph(`${label}: `, some(items, show), ".");
  const scoped = (scope, text) => anchor(linkHere({ source: null, pin: null, channel: null, ...scope }), text);
  return [
    line("Channels whose statistics have moved, which a rollback mends", others.filter(isSpoilt), toChannel),
    line(
      "Other drifted channels",
      others.filter((other) => !isSpoilt(other)),
      toChannel,
    ),
    line(route.source ? "Other drifted sources" : "Drifted sources", sources, ({ source }) =>
      scoped({ source }, sourceName(source)),
    ),
    line("Drifted under another pin", pins, (other) => scoped({ pin: pinKey(other) }, pinName(pinKey(other)))),
  ];
}
