// Commands to copy. The pages change nothing themselves.

import { apiKey } from "./api.js";
import { html, update } from "./dom.js";
import { note } from "./parts.js";

const SERVER = new URL(".", location.href).href.slice(0, -1).replaceAll("'", "%27");
const URL_FLAG = /^[\w./:-]+$/.test(SERVER) ? `--url ${SERVER}` : `--url '${SERVER}'`;

/** Points the server's command at this server. It may chain commands, but only those without quoted words. */
export function command(line) {
  const text = (line.includes("'") ? [line] : line.split(" && ")).map((each) => `${each} ${URL_FLAG}`).join(" && ");
  const copy = html("button", { type: "button", "data-copy": "" }, "Copy");
  return [
    html("div", { class: "command" }, html("pre", {}, text), copy),
    apiKey.get() && note("First export BN_API_KEY, with a key that has the scope admin."),
  ];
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
