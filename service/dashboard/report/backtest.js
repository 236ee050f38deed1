// The report of `bnserve backtest`: each column over the whole file, and then each incident with its pictures.

import { legendKey, plot } from "../static/charts/chart.js";
import { course, courseLegend, measureName } from "../static/charts/course.js";
import { html } from "../static/dom.js";
import { channelPictures, isAboutVolume, showRows } from "../static/charts/evidence.js";
import * as format from "../static/format.js";
import { named, note, paragraph, stack } from "../static/parts.js";
import { badge } from "../static/status.js";
import { notes, report, showReport } from "./frame.js";

const MOST_AT_THE_TOP = 5;

const { incidents, start, end } = report;
const atTheTop = incidents.filter(({ rank }) => rank < MOST_AT_THE_TOP);
const sections = new Map(incidents.map((incident) => [incident, section(incident, atTheTop.includes(incident))]));

function timeOf(incident) {
  const began = report.has_whole_days ? format.date(incident.start) : format.moment(incident.start);
  return incident.end ? `${began}, for ${format.elapsed(incident.start, incident.end)}` : `${began}, to the end`;
}

function open(incident) {
  sections.get(incident).open = true;
  sections.get(incident).querySelector("summary").focus();
  sections.get(incident).scrollIntoView();
}

function headline(incident) {
  const sentence = html("span", { class: "sentence" }, named(incident.summary));
  return [badge(incident.state), sentence, html("small", {}, `${timeOf(incident)} · ${incident.reasons.join(", ")}`)];
}

function brief(incident) {
  const button = html("button", { type: "button", class: "headline" }, headline(incident));
  button.addEventListener("click", () => open(incident));
  return button;
}

function section(incident, isOpen) {
  const { evidence, advice } = incident;
  const pictures = (evidence?.channels ?? []).map((channel) => {
    const drawn = channelPictures();
    drawn.show(incident, channel, evidence.left_out);
    return drawn.element;
  });
  if (evidence && isAboutVolume(incident)) {
    const rows = plot("Rows in each step");
    showRows(rows, incident, evidence);
    pictures.unshift(rows.element);
  }
  const body = stack(
    advice.map(({ text }) => paragraph(text)),
    evidence ? pictures : note("Only the worst incidents have pictures, to keep this file small."),
  );
  return html(
    "details",
    { class: "card", open: isOpen },
    html("summary", { class: "headline" }, headline(incident)),
    body,
  );
}

function overTheFile({ title, index, measure, of, steps }) {
  const shows = (channel) =>
    of
      ? channel.name === title
      : channel.index === index && (measure === "middle" || channel.reasons.includes("missing"));
  const concerns = (incident) => (measure === "rows" ? isAboutVolume(incident) : incident.channels.some(shows));
  const drawn = plot(`${title} over the whole file`);
  const frame = { incidents: incidents.filter(concerns), during: [start, end].map(Date.parse), open };
  const legend = [legendKey("learnt", "learnt from"), courseLegend(measure)];
  const height = measure === "middle" ? 190 : 130;
  drawn.show({ title, remark: measureName(measure, of) || "in each step", legend }, (width) =>
    course({ ...frame, measure, steps, height, learntUntil: report.learnt_until, zoomed: measure === "middle" }, width),
  );
  return drawn.element;
}

const isCut = atTheTop.length < incidents.length;
const remark = isCut && note(`These are the ${MOST_AT_THE_TOP} worst. All of them follow the charts.`);
showReport(
  incidents.length > 0 && html("section", { class: "card" }, atTheTop.map(brief), remark),
  notes,
  report.charts.map(overTheFile),
  incidents.length > 0 && [html("h2", { class: "section" }, "Each incident"), [...sections.values()]],
);
