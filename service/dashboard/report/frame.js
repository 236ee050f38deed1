// A report's data, and where its pictures go. Its heading is in the file already, for a reader without scripts.

import { html } from "../static/dom.js";
import { named, note, stack } from "../static/parts.js";

export const report = JSON.parse(document.getElementById("report").textContent);

const lines = report.notes.map((text) => note(named(text)));
export const notes = html("div", { class: "notes" }, lines);

export const showReport = (...content) => document.getElementById("pictures").replaceChildren(stack(content));
