// One incident: the server's sentence and advice, and the pictures that prove it.

import { reader } from "../api.js";
import { plot } from "../charts/chart.js";
import { atThisServer } from "../commands.js";
import { MEASURES, written, writtenRange } from "../charts/course.js";
import { html, update } from "../dom.js";
import { channelPictures, channelTitle, isAboutVolume, showRows } from "../charts/evidence.js";
import * as format from "../format.js";
import { lengthOf } from "./incident-table.js";
import { listing } from "../listing.js";
import { partOf } from "../names.js";
import { anchor, card, heading, named, paragraph, slot, stack, tile } from "../parts.js";
import { WINDOWS, link } from "../route.js";
import { badge } from "../status.js";

const AGES_A_WINDOW = 4; // old traffic is kept in wide buckets, so the way to it leads through a long window

export function incidentPage(id) {
  const [top, tiles, advice] = [slot("div", "heading incident"), slot("dl", "tiles"), slot("div", "prose")];
  const [rows, pictures, others] = [plot("Rows in each step"), [channelPictures()], stack()];
  const keyOf = ({ layer, index }) => `${layer} ${index}`;
  const channels = listing({ title: "Channels", noun: "channels", pageSize: 10, keyOf, parameter: null });
  const [lead, rest] = [stack(pictures[0].element), stack(others)];
  const content = stack(top, tiles, lead, card("What to do", null, advice), rest, channels.element);

  function showPictures(incident, evidence) {
    while (pictures.length < evidence.channels.length) {
      pictures.push(channelPictures());
      others.append(pictures.at(-1).element);
    }
    pictures.forEach((each, place) => (each.element.hidden = place >= evidence.channels.length));
    evidence.channels.forEach((channel, place) => pictures[place].show(incident, channel));
    const home = isAboutVolume(incident) ? lead : rest;
    if (rows.element.parentNode !== home) home.append(rows.element);
    showRows(rows, incident, evidence.rows);
  }

  return async function refresh(_, signal) {
    const read = reader("incidents", id, signal);
    const [incident, evidence] = await Promise.all([read(""), read("/evidence")]);
    signal.throwIfAborted();
    const trail = [[link({ page: "incidents" }), "Incidents"]];
    update(top, heading(trail, named(incident.summary), badge(incident.state), [`Incident ${incident.id}`]));
    update(tiles, facts(incident));
    update(advice, incident.end ? outcome(incident) : whatToDo(incident));
    showPictures(incident, evidence);
    channels.element.hidden = !incident.channels.length;
    channels.show({ columns: channelColumns(incident), find: () => incident.channels });
    return content;
  };
}

/** The page of a layer or a model, at the incident's time. */
function linkAround({ start, end }, page, name, more = {}) {
  const [from, to, now] = [start, end ?? Date.now(), Date.now()].map((time) => new Date(time) / 1000);
  const wanted = Math.max(3 * (to - from), (now - from) / AGES_A_WINDOW);
  const lengths = [...WINDOWS.keys()];
  const window = lengths.find((length) => length >= wanted) ?? lengths.at(-1);
  const until = Math.ceil((from + to + window) / 2);
  return link({ page, name, window, until: until < now ? until : null, ...more });
}

function facts(incident) {
  const { name, kind, start, end, reasons, state } = incident;
  const time = (label, moment) => tile(label, format.clock(moment), `${format.date(moment)}, ${format.zone(moment)}`);
  // A model that only fell silent has no kind. A layer's address leads on to the model of that name.
  const home = linkAround(incident, kind ? "models" : "layers", name, { source: incident.source });
  return [
    tile("Where", anchor(home, name), named(partOf(incident) ?? "all of its traffic")),
    time("Began", start),
    end ? time(state === "accepted" ? "Accepted" : "Ended", end) : tile("Open for", lengthOf(incident), "so far"),
    tile("Reasons", reasons.join(", "), kind && `of the kind ${kind}`),
  ];
}

const whatToDo = ({ advice }) => advice.map(({ text, command }) => [paragraph(text), command && atThisServer(command)]);

const outcome = (incident) => [
  paragraph(
    `Nothing. It lasted ${lengthOf(incident)}, and `,
    incident.state === "accepted"
      ? ["was accepted as normal", incident.accepted_by && [" by ", named(incident.accepted_by)], "."]
      : "is over.",
  ),
  incident.note !== null && paragraph("Note: ", named(incident.note)),
];

function channelColumns(incident) {
  const home = ({ layer, index }) => linkAround(incident, "layers", layer, { channel: index, source: incident.source });
  const title = (channel) => [
    anchor(home(channel), channelTitle(incident, channel)),
    html("small", {}, MEASURES[channel.measure]),
  ];
  const seen = ({ measure, seen, usual }) => written(measure, seen, Math.abs(seen - usual[0]) || Infinity);
  return [
    ["Channel", title, "name"],
    ["Reasons", ({ reasons }) => reasons.join(", "), "name roomy"],
    ["Seen", seen, "number"],
    ["Usual", ({ measure, usual }) => writtenRange(measure, usual), "number"],
  ];
}
