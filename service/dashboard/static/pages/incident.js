// One incident: the server's sentence and advice, and the pictures that prove it.

import { get } from "../api.js";
import { plot } from "../charts/chart.js";
import { measureName, written, writtenRange } from "../charts/course.js";
import { html, update } from "../dom.js";
import { channelPictures, channelTitle, isAboutVolume, showRows } from "../charts/evidence.js";
import * as format from "../format.js";
import { incidentListing, lengthOf } from "./incident-table.js";
import { listing } from "../listing.js";
import { partOf } from "../names.js";
import { anchor, card, heading, named, paragraph, slot, stack, tile } from "../parts.js";
import { WINDOWS, link } from "../route.js";
import { advice, badge } from "../status.js";

const AGES_A_WINDOW = 4; // old traffic is kept in wide buckets, so the way to it leads through a long window

export function incidentPage(id) {
  const [top, tiles, steps] = [slot("div", "heading incident"), slot("dl", "tiles"), slot("div", "prose")];
  const [rows, pictures, others] = [plot("Rows in each step"), [channelPictures()], stack()];
  const keyOf = ({ layer, index }) => `${layer} ${index}`;
  const channels = listing({ title: "Channels", noun: "channels", pageSize: 10, keyOf, parameter: null });
  const [lead, rest] = [stack(pictures[0].element), stack(others)];
  const beside = incidentListing("Also open here", "others", 5);
  const content = stack(top, tiles, lead, card("What to do", null, steps), rest, channels.element, beside.element);

  function showPictures(incident, evidence) {
    while (pictures.length < evidence.channels.length) {
      pictures.push(channelPictures());
      others.append(pictures.at(-1).element);
    }
    pictures.forEach((each, place) => (each.element.hidden = place >= evidence.channels.length));
    evidence.channels.forEach((channel, place) => pictures[place].show(incident, channel, evidence.left_out));
    const home = isAboutVolume(incident) ? lead : rest;
    if (rows.element.parentNode !== home) home.append(rows.element);
    showRows(rows, incident, evidence);
  }

  return async function refresh(_, signal) {
    const incident = await get(`dashboard/incidents/${encodeURIComponent(id)}`, {}, signal);
    signal.throwIfAborted();
    const trail = [[link({ page: "incidents" }), "Incidents"]];
    update(top, heading(trail, named(incident.summary), badge(incident.state), [`Incident ${incident.id}`]));
    update(tiles, facts(incident));
    update(steps, advice(incident.advice), acceptance(incident));
    showPictures(incident, incident.evidence);
    channels.element.hidden = !incident.channels.length;
    channels.show({ columns: channelColumns(incident), rows: incident.channels });
    beside.element.hidden = !incident.others.length;
    beside.show(incident.others);
    return content;
  };
}

/** The page of a layer or a model, at the incident's time. */
function linkAround({ start, end, address }, changes = {}) {
  const [from, to, now] = [start, end ?? Date.now(), Date.now()].map((time) => new Date(time) / 1000);
  const wanted = Math.max(3 * (to - from), (now - from) / AGES_A_WINDOW);
  const lengths = [...WINDOWS.keys()];
  const window = lengths.find((length) => length >= wanted) ?? lengths.at(-1);
  const until = Math.ceil((from + to + window) / 2);
  return link({ ...address, window, until: until < now ? until : null, ...changes });
}

function facts(incident) {
  const { name, kind, start, end, reasons, state } = incident;
  const time = (label, moment) => tile(label, format.clock(moment), `${format.date(moment)}, ${format.zone(moment)}`);
  return [
    tile("Where", anchor(linkAround(incident), incident.key ?? name), named(whichPart(incident))),
    time("Began", start),
    end ? time(state === "accepted" ? "Accepted" : "Ended", end) : tile("Open for", lengthOf(incident), "so far"),
    tile("Reasons", reasons.join(", "), kind && `of the kind ${kind}`),
  ];
}

const whichPart = (incident) =>
  incident.key === null ? (partOf(incident) ?? "all of its traffic") : `${partOf(incident)} of ${incident.name}`;

const acceptance = ({ accepted_by: who, note }) => [
  who && paragraph("Accepted by ", named(who), "."),
  note !== null && paragraph("Note: ", named(note)),
];

/** A category, a key and a delivery have no drift of their own to show. */
function channelColumns(incident) {
  const hasDrift = ({ index }) => incident.key === null && !incident.delivery && index < incident.width;
  const own = (channel) => (hasDrift(channel) ? { page: "layers", name: channel.layer, channel: channel.index } : {});
  const title = (channel) => [
    anchor(linkAround(incident, own(channel)), channelTitle(incident, channel)),
    html("small", {}, measureName(channel.measure, incident.evidence.channels.find(isOf(channel))?.of)),
  ];
  const isOf = (channel) => (other) => other.layer === channel.layer && other.index === channel.index;
  const seen = ({ measure, seen, usual }) => written(measure, seen, Math.abs(seen - usual[0]) || Infinity);
  return [
    ["Channel", title, "name"],
    ["Reasons", ({ reasons }) => reasons.join(", "), "name roomy"],
    ["Seen", seen, "number"],
    ["Usual", ({ measure, usual }) => writtenRange(measure, usual), "number"],
    ["Since", ({ since, until }) => (until ? format.span([since, until]) : format.moment(since)), "number wide"],
  ];
}
