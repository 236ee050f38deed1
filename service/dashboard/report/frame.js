// A report's data, and where its pictures go. Its heading is in the file already, for a reader without scripts.

import { stack } from "../static/parts.js";

export const report = JSON.parse(document.getElementById("report").textContent);

export const showReport = (...content) => document.getElementById("pictures").replaceChildren(stack(content));
