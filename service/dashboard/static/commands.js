// Commands to copy. The pages change nothing themselves.

import { apiKey } from "./api.js";
import { html, update } from "./dom.js";
import { note } from "./parts.js";

const SERVER = new URL(".", location.href).href.slice(0, -1);

/** One word for a POSIX shell. */
const quoted = (word) => (/^[\w./:=@,-]+$/.test(word) ? word : `'${String(word).replaceAll("'", "'\\''")}'`);

const block = (text) => [
  html("div", { class: "command" }, html("pre", {}, text), html("button", { type: "button", "data-copy": "" }, "Copy")),
  apiKey.get() && note("First export BN_API_KEY, with a key that has the scope admin."),
];

/** Points the server's own advice at this server. It may chain commands, but only those without quoted words. */
export function atThisServer(command) {
  const chain = command.includes("'") ? [command] : command.split(" && ");
  return block(chain.map((each) => `${each} --url ${quoted(SERVER)}`).join(" && "));
}

export const bnserve = (...words) => atThisServer(["bnserve", ...words].map(quoted).join(" "));

export function baselineFromTraffic(layer, window) {
  const key = apiKey.get() ? ' -H "Authorization: Bearer $BN_API_KEY"' : "";
  const url = quoted(`${SERVER}/v1/layers/${layer}/baseline`);
  return block(`curl -X PUT ${url}${key} -H 'Content-Type: application/json' -d '{"window": ${window}}'`);
}

document.addEventListener("click", async ({ target }) => {
  if (!target.matches("[data-copy]")) return;
  const text = target.previousElementSibling;
  getSelection().selectAllChildren(text);
  try {
    await navigator.clipboard.writeText(text.textContent);
    update(target, "Copied");
  } catch {
    update(target, "Selected"); // browsers keep the clipboard from pages on plain HTTP
  }
});
