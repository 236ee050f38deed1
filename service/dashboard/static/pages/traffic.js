// The traffic of a layer or a model in a window: which time and source, the rows over time, and the word on its drift.

import { unlessBlind } from "../api.js";
import { legendKey, plot } from "../charts/chart.js";
import { course } from "../charts/course.js";
import { html, update } from "../dom.js";
import * as format from "../format.js";
import { incidentLink } from "./incident-table.js";
import { pinKey, pinName, sourceName } from "../names.js";
import { callout, chooser, named, paragraph, slot, some, stack } from "../parts.js";
import { WINDOWS, linkHere } from "../route.js";

const SHORTEST_SPAN_MS = 30_000;
const MOST_STEPS = 2000; // a short burst has short steps, even in a long window

/** The drift that the address asks for, and that of `everything` in its window. */
export async function readDrift(read, { window, until }, filter) {
  const report = (query) => read("/drift", { window, until, ...query }).catch(unlessBlind);
  const whole = report({});
  const [drift, everything] = await Promise.all([Object.values(filter).some(Boolean) ? report(filter) : whole, whole]);
  return drift && everything ? { drift, everything } : {};
}

/**
 * The time to show, which is the window or the part of it since the layer was made, and its steps.
 * A step has a `point` unless it had neither traffic nor a write.
 */
export function historySteps(history, { created_at }, { until }) {
  const to = until ? until * 1000 : Date.parse(history.now);
  const points = new Map(history.points.map((point) => [Date.parse(point.time), point]));
  const born = Math.min(Date.parse(created_at), ...points.keys());
  const from = Math.min(to - SHORTEST_SPAN_MS, Math.max(to - history.window * 1000, born));
  const length = history.step * 1000;
  const [first, last] = [Math.floor(from / length), Math.ceil(to / length)];
  const all = () => Array.from({ length: last - first }, (_, step) => (first + step) * length);
  const starts = last - first > MOST_STEPS ? [...points.keys()] : all();
  return {
    during: [from, to],
    steps: starts.map((start) => ({ start, end: start + length, point: points.get(start) })),
  };
}

/** `show` takes the page's view, a remark on whose rows they are, and what to say of the drift. */
export function trafficSection() {
  const go = (changes) => location.assign(linkHere({ ...changes, channel: null }));
  const source = chooser("Source", "All", (source) => go({ source }));
  const pin = chooser("Pin", "The deciding one", (pin) => go({ pin }));
  const [time, notes, rows, verdict] = [timeControl(), stack(), plot("Rows over time"), slot("div", "section")];
  const controls = html("div", { class: "controls" }, time.element, source.element, pin.element);

  function show(view, remark, ...words) {
    const { drift, everything, route, history, incidents, during } = view;
    const sources = everything.sources.map(({ source }) => [source, sourceName(source)]);
    const pins = (everything.pins ?? []).map((each) => [pinKey(each), pinName(pinKey(each))]);
    source.show(sources, route.source);
    pin.show(pins.length > 1 ? pins : [], route.pin);
    time.show(route);
    update(
      notes,
      route.until && callout("calm", `The traffic and drift below are of the past: ${format.span(during)}.`),
      !drift.samples && route.source && absent(`names the source ${route.source}`, sources),
      !drift.samples && route.pin && absent(`has the pin ${route.pin}`, pins),
    );
    const field = route.pin ? "samples" : "all_samples"; // or a promotion would look like a silence
    const counted = ({ start, end, point }) => ({ start, end, value: point?.[field] ?? 0, usual: [null, null] });
    const open = (incident) => location.assign(incidentLink(incident));
    const unit = [`rows in each ${format.duration(history.step)}`, remark];
    rows.show({ title: "Traffic", remark: unit, legend: legendKey("incidents", "incident") }, (width) =>
      course({ measure: "rows", steps: view.steps.map(counted), incidents, during, height: 150, open }, width),
    );
    const story = paragraph(tally(drift, route.until), words.some(Boolean) ? words : meaning(view));
    update(verdict, html("h2", {}, "Drift"), story);
  }

  return { element: stack(controls, notes, rows.element, verdict), show };
}

function tally({ channels, layers, against, samples, pins = [], reference_version }, until) {
  if (!samples) return "No inference traffic in this window. ";
  const parts = channels ?? layers;
  const drifted = format.count(parts.filter((part) => part.drifted).length);
  const all = format.counted(parts.length, channels ? "channel" : "layer");
  const whose = pins.length > (until ? 0 : 1) ? ` served by version ${reference_version}` : "";
  return `${drifted} of ${all} differ from the ${against}, in ${format.counted(samples, "row")}${whose}. `;
}

/** Nobody should retrain on the rows of a fault. */
function meaning({ drift, incidents, during: [from, to] }) {
  if (!drift.drifted) return null;
  const isInWindow = ({ start, end }) => Date.parse(start) < to && (!end || Date.parse(end) > from);
  return incidents.some((incident) => incident.state !== "accepted" && isInWindow(incident))
    ? "That includes the time of an incident, so it is no ground for retraining."
    : "That pages nobody. If it lasts, it may be time to retrain.";
}

const absent = (what, choices) =>
  callout(
    "warning",
    `No traffic in this window ${what}. `,
    choices.length > 0 && ["It has: ", some(choices, ([, text]) => named(text)), "."],
  );

/** Moves the window into the past. */
function timeControl() {
  const go = (until) => linkHere({ until: until < Date.now() / 1000 ? Math.round(until) : null, channel: null });
  const field = html("input", { type: "datetime-local", min: "1971-01-01T00:00" });
  const [earlier, later] = [slot("span"), slot("span", "controls")];
  let typed = null; // the address that typing has led to. Each digit changes it, but Back should undo them all
  field.addEventListener("change", () => {
    if (!field.validity.valid || !field.value) return;
    const isTyping = typed === linkHere({ channel: null });
    typed = go(new Date(field.value) / 1000);
    location[isTyping ? "replace" : "assign"](typed);
  });
  return {
    element: html("div", { class: "controls time" }, earlier, html("label", {}, "Up to", field), later),
    show({ until, window }) {
      const button = (href, text) => html("a", { class: "button", href, "data-key": text }, text);
      const end = until ?? Date.now() / 1000;
      update(earlier, button(go(end - window), `‹ ${WINDOWS.get(window)}`));
      update(later, until && [button(go(end + window), `${WINDOWS.get(window)} ›`), button(go(Infinity), "Now")]);
      const onTheClock = new Date(end * 1000 - format.zoneOffset(end * 1000));
      const isTyping = document.activeElement === field && (!typed || typed === linkHere({ channel: null }));
      if (!isTyping) [field.value, typed] = [onTheClock.toISOString().slice(0, 16), null];
    },
  };
}
