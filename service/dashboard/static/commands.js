// Commands to copy. The pages change nothing themselves.

import { apiKey } from "./api.js";
import { html, update } from "./dom.js";

const SERVER = new URL(".", location.href).href.slice(0, -1);

/** One word for a POSIX shell. */
const quoted = (word) => (/^[\w./:=@,-]+$/.test(word) ? word : `'${String(word).replaceAll("'", "'\\''")}'`);

const block = (text) =>
  html("div", { class: "command" }, html("pre", {}, text), html("button", { type: "button", "data-copy": "" }, "Copy"));

export const bnserve = (...words) => block(["bnserve", ...words, "--url", SERVER].map(quoted).join(" "));

/** `target` is a tag or a version. Traffic that is pinned to a tag is served by that, so the tag must move instead. */
export function rollBack(layer, target, tag = null) {
  if (!tag) return bnserve("rollback", layer, target);
  return bnserve("snapshot", layer, tag, typeof target === "number" ? "--version" : "--from", target, "--replace");
}

export function baselineFromTraffic(layer, window) {
  const key = apiKey.get() ? ' -H "Authorization: Bearer $BN_API_KEY"' : "";
  const url = quoted(`${SERVER}/v1/layers/${layer}/baseline`);
  return block(`curl -X PUT ${url}${key} -H 'Content-Type: application/json' -d '{"window": ${window}}'`);
}

/** A call of `bn_client.torch`. A JSON string is a Python string, too. */
function torchCall(name, leading, model, keywords) {
  const given = Object.entries(keywords).filter(([, value]) => value);
  const all = [
    ...leading,
    `Client(${JSON.stringify(SERVER)})`,
    JSON.stringify(model),
    ...given.map((x) => x.join("=")),
  ];
  return block(`from bn_client import Client\nfrom bn_client.torch import ${name}\n\n${name}(${all.join(", ")})`);
}

export function adapt(model, tag, source) {
  const copy = `${model}-${source ?? "adapted"}`.slice(0, 200);
  return torchCall("adapt", ["model", "batches"], model, {
    snapshot: tag && JSON.stringify(tag),
    save_as: JSON.stringify(copy),
  });
}

export const publishBaseline = (model) => torchCall("publish", ["model"], model, { baseline: "clean_batches" });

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
