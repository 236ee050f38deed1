// Says how fresh the page is, and asks for a key when the server wants one.

import { ApiError, apiKey, isAlive } from "./api.js";
import { update } from "./dom.js";
import * as format from "./format.js";

const WATCH_MS = 500;
const LIVE_MS = 3000; // an older picture says its age
const HEARTBEAT_PATIENCE_MS = 2000;

const byId = (id) => document.getElementById(id);

let shownAt = null;
let probing = false;

function setState(state, label) {
  document.body.dataset.state = state;
  update(byId("connection"), label);
  byId("trouble").hidden = state !== "trouble";
  byId("key-form").hidden = state !== "locked";
  byId("forget-key").hidden = !apiKey.get();
  showChecking(false);
}

function showChecking(checking) {
  byId("connect").disabled = byId("key").readOnly = checking;
  update(byId("connect"), checking ? "Checking…" : "Connect");
}

export function showLoading() {
  shownAt = null;
  if (document.body.dataset.state !== "locked") setState("waiting", "Loading");
}

export function showLive() {
  shownAt = Date.now();
  byId("key").value = "";
  setState("live", "Live");
}

export function showTrouble(error) {
  if (!(error instanceof ApiError)) reportError(error);
  setState("trouble", error.status === 0 || error.code === "no_replica" ? "Disconnected" : "Unavailable");
  const age = shownAt ? ` This is how things stood at ${format.moment(shownAt)}.` : "";
  update(byId("trouble"), `Cannot update: ${error.message}.${age} Trying again.`);
}

export function askForKey() {
  byId("key-refused").hidden = !apiKey.get();
  apiKey.forget();
  setState("locked", "Locked");
  byId("key").value = "";
  byId("key").focus();
}

/** A large report takes a while, too. Only a server that also fails to answer a trifle is hung. */
async function watch() {
  const isWaiting = () => ["live", "waiting"].includes(document.body.dataset.state) || byId("connect").disabled;
  const isStale = () => !document.hidden && isWaiting() && (!shownAt || Date.now() - shownAt >= LIVE_MS);
  if (!isStale()) return;
  if (shownAt && !byId("connect").disabled) setState("waiting", `As of ${format.clock(shownAt)}`);
  if (probing) return;
  probing = true;
  if (!(await isAlive(HEARTBEAT_PATIENCE_MS)) && isStale())
    showTrouble(new ApiError(0, null, "the server does not answer"));
  setTimeout(() => (probing = false), HEARTBEAT_PATIENCE_MS);
}

export function connect(refresh) {
  byId("key-form").addEventListener("submit", (event) => {
    event.preventDefault();
    apiKey.set(byId("key").value.trim());
    byId("key-refused").hidden = true;
    showChecking(true);
    refresh();
  });
  byId("forget-key").addEventListener("click", () => {
    apiKey.forget();
    location.reload();
  });
  setInterval(watch, WATCH_MS);
}
