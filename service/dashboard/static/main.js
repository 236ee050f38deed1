// Keeps the page that the URL names up to date.

import { askForKey, connect, showLive, showLoading, showTrouble } from "./connection.js";
import { html, update } from "./dom.js";
import { incidentPage } from "./pages/incident.js";
import { incidentsPage } from "./pages/incidents.js";
import { layerPage } from "./pages/layer.js";
import { modelPage } from "./pages/model.js";
import { overviewPage } from "./pages/overview.js";
import { notice } from "./parts.js";
import { WINDOWS, currentRoute, ignoredParameters, link, linkHere } from "./route.js";
import { snapshotsPage, versionsPage } from "./pages/versions.js";

const PAUSE_MS = 1500;
const PAUSE_PER_COST = 4; // a costly page is refreshed less often, so that watching never loads the server much
const LONGEST_PAUSE_MS = 15_000;

// Each makes a page's `refresh(route, signal)`, which brings its element up to date and gives it.
const PAGES = new Map([
  ["", overviewPage],
  ["incidents", (id) => (id ? incidentPage(id) : incidentsPage())],
  ["layers", layerPage],
  ["layers/versions", versionsPage],
  ["models", modelPage],
  ["models/snapshots", snapshotsPage],
]);
// Answers that are about the address, not about the server's health.
const DEAD_ENDS = new Map([
  ["layer_not_found", "No such layer"],
  ["model_not_found", "No such model"],
  ["incident_not_found", "No such incident"],
  ["route_not_found", "No such page"],
  ["invalid_name", "No such name"],
  ["invalid_query", "No such view"],
  ["insufficient_scope", "Not for this key"],
]);

const main = document.getElementById("page");

let page = null;
let round = new AbortController();
let timer = null;
let scrollTo = null; // once the view that the address names is shown
let address = null; // that the page has taken up. The browser's own runs ahead of it until "hashchange"

const deadEnd = (title, detail) =>
  notice(title, html("p", {}, detail), html("p", {}, html("a", { href: link({}) }, "Go to the overview.")));
const unknownPage = () => async () => deadEnd("No such page", "The dashboard has nothing at this address.");

function navigate() {
  const { page: kind, name, after } = currentRoute();
  const isOther = page?.kind !== kind || page.name !== name;
  scrollTo = history.state?.scroll ?? (isOther || after !== page.after ? 0 : null);
  if (isOther) {
    const lacksName = !name && !["", "incidents"].includes(kind);
    page = { kind, name, refresh: ((!lacksName && PAGES.get(kind)) || unknownPage)(name) };
    document.title = `${name ?? (kind || "Overview")} · batchnorm-service`;
    main.replaceChildren();
    showLoading();
  }
  page.after = after;
  takeUpAddress();
  refresh();
}

/** Each step of the history keeps the reader's place, since the browser would restore that before the page is there. */
const keepPlace = () => scrollTo === null && address === location.hash && history.replaceState({ scroll: scrollY }, "");

function takeUpAddress() {
  address = location.hash;
  const chosen = currentRoute().window;
  const choice = ([window, label]) =>
    html("a", { href: linkHere({ window }), "aria-current": window === chosen }, label);
  document.getElementById("home").href = link({});
  update(document.getElementById("windows"), page.kind !== "incidents" && [...WINDOWS].map(choice));
  const ignored = ignoredParameters().join(", ");
  update(
    document.getElementById("ignored"),
    ignored.length > 0 && `This part of the address means nothing here: ${ignored}`,
  );
}

async function refresh() {
  clearTimeout(timer);
  round.abort();
  if (document.hidden) return;
  round = new AbortController();
  const [{ signal }, start] = [round, performance.now()];
  try {
    show(await page.refresh(currentRoute(), signal));
  } catch (error) {
    if (signal.aborted) return;
    if (error.status === 401) {
      main.replaceChildren();
      return askForKey();
    }
    if (DEAD_ENDS.has(error.code)) show(deadEnd(DEAD_ENDS.get(error.code), `The server says: ${error.message}.`));
    else showTrouble(error);
  }
  const pause = Math.max(PAUSE_MS, PAUSE_PER_COST * (performance.now() - start));
  timer = setTimeout(refresh, Math.min(pause, LONGEST_PAUSE_MS));
}

function show(content) {
  showLive();
  if (!main.firstChild?.isEqualNode(content)) {
    main.replaceChildren(content);
    if (!document.activeElement.checkVisibility() || document.activeElement === document.body)
      main.focus({ preventScroll: true });
  }
  // A chart gets its height a frame after its width.
  const place = scrollTo;
  const settle = () => scrollTo === place && (scroll(0, place), (scrollTo = null));
  if (place !== null) requestAnimationFrame(() => requestAnimationFrame(() => requestAnimationFrame(settle)));
}

connect(refresh);
document.addEventListener("visibilitychange", refresh);
addEventListener("hashchange", navigate);
addEventListener("amended", ({ detail: isNews }) => (takeUpAddress(), isNews && refresh()));
for (const event of ["scrollend", "click"]) addEventListener(event, keepPlace, { capture: true });
history.scrollRestoration = "manual";
navigate();
