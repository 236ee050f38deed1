// The server's word for a state, and its remarks for the top of a page.

import { command } from "./commands.js";
import { html } from "./dom.js";
import { anchor, named, paragraph } from "./parts.js";
import { link } from "./route.js";

const STATES = {
  incident: ["Incident", "bad"],
  refused: ["Refused", "warning"],
  unfit: ["Do not promote", "warning"],
  paused: ["Paused", "warning"],
  muted: ["Muted", "calm"],
  learning: ["Learning", "calm"],
  watching: ["Watching", "good"],
  idle: ["No traffic", "faint"],
};
const OF_INCIDENTS = { open: ["Open", "bad"], ended: ["Ended", "faint"], accepted: ["Accepted", "faint"] };

export const LABELS = Object.entries(STATES).map(([state, [label]]) => [state, label]);

export function badge(state) {
  const [label, tone] = STATES[state] ?? OF_INCIDENTS[state];
  return html("span", { class: `badge ${tone}` }, label);
}

export const stateCell = ({ state, remarks }) => [badge(state), html("small", {}, remarks.join(" · "))];

export const notes = (callouts) =>
  callouts.map(({ tone, text, command: line, link: { text: label, ...address } = {} }) =>
    html(
      "div",
      { class: `callout ${tone} prose` },
      paragraph(named(text), label && [" ", anchor(link(address), label)]),
      line && command(line),
    ),
  );

export const advice = (steps) =>
  steps.map(({ text, command: line }) => [paragraph(named(text)), line && command(line)]);
