// Keeps the page that the URL names up to date, and says so when it cannot.

import { ApiError, apiKey } from "./api.js";
import { html, update } from "./dom.js";
import * as format from "./format.js";
import { layerPage } from "./layer.js";
import { overviewPage } from "./overview.js";
import { WINDOWS, currentRoute, link } from "./route.js";

const PAUSE_MS = 1500;
const PAUSE_PER_COST = 4; // a costly page is refreshed less often, so that watching never loads the server much
const LONGEST_PAUSE_MS = 15_000;

const byId = (id) => document.getElementById(id);

let page = null;
let round = new AbortController();
let timer = null;

function navigate() {
  const route = currentRoute();
  if (page?.layer !== route.layer) {
    page = { layer: route.layer, refresh: route.layer ? layerPage(route.layer) : overviewPage(), shownAt: null };
    document.title = `${route.layer ?? "Layers"} · batchnorm-service`;
    byId("page").replaceChildren();
  }
  byId("home").href = link({ window: route.window });
  const choice = ([window, label]) =>
    html("a", { href: link({ ...route, window }), "aria-current": window === route.window }, label);
  update(byId("windows"), [...WINDOWS].map(choice));
  refresh();
}

async function refresh() {
  clearTimeout(timer);
  round.abort();
  if (document.hidden) return;
  round = new AbortController();
  const [{ signal }, start] = [round, performance.now()];
  try {
    showContent(await page.refresh(currentRoute(), signal));
  } catch (error) {
    if (signal.aborted) return;
    if (error.status === 401) return askForKey();
    showTrouble(error);
  }
  const pause = Math.max(PAUSE_MS, PAUSE_PER_COST * (performance.now() - start));
  timer = setTimeout(refresh, Math.min(pause, LONGEST_PAUSE_MS));
}

function setState(state, label) {
  document.body.dataset.state = state;
  update(byId("connection"), label);
  byId("trouble").hidden = state !== "trouble";
  byId("key-form").hidden = state !== "locked";
  byId("forget-key").hidden = !apiKey.get();
}

function showContent(content) {
  setState("live", "Live");
  page.shownAt = Date.now();
  if (byId("page").firstChild === content) return;
  byId("page").replaceChildren(content);
  if (document.activeElement === document.body) byId("page").focus({ preventScroll: true });
}

function showTrouble(error) {
  if (!(error instanceof ApiError)) reportError(error);
  setState("trouble", error.status === 0 ? "Disconnected" : "Unavailable");
  const age = page.shownAt ? ` This is how things stood at ${format.clock(page.shownAt)}.` : "";
  update(byId("trouble"), `Cannot update: ${error.message}.${age} Trying again.`);
}

function askForKey() {
  byId("key-refused").hidden = !apiKey.get();
  apiKey.forget();
  setState("locked", "Locked");
  byId("page").replaceChildren();
  byId("key").focus();
}

byId("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  apiKey.set(byId("key").value.trim());
  event.target.reset();
  refresh();
});
byId("forget-key").addEventListener("click", () => {
  apiKey.forget();
  location.reload();
});
document.addEventListener("visibilitychange", refresh);
addEventListener("hashchange", navigate);
navigate();
