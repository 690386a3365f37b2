// Reads the server's state every second, and shows the page that the address names.

import { choiceIn, choose } from "./address.js";
import { Refusal, forgetAll, hasKey, read, setKey, urlOf } from "./api.js";
import { byId, onClick, setNotice, setText } from "./dom.js";
import { showLinks } from "./links.js";
import { showNotLoaded } from "./on-demand.js";
import { showOverview } from "./overview.js";
import { abandonDrafts } from "./request/drafts.js";
import { forgetSignature, showSignature } from "./signature.js";
import { history, redrawTraffic, secondsNow, showTraffic } from "./traffic/traffic.js";
import { counted } from "./units.js";
import { showVersions } from "./versions.js";
import { showWarnings } from "./warnings.js";

const READ_EVERY_MS = 1000;
const ABSENT = "The server has no model of this name. It appears here if it comes.";

let state = null;
let endPause = () => {};

const question = () => ({ model: choiceIn().model, search: byId("search").value });

function draw() {
  if (!state) return;
  const choice = choiceIn();
  const name = choice.model;
  // Just after a click the state is still about another page, and has only this model's summary.
  const isCurrent = state.chosen === name;
  const model = isCurrent ? state.model : state.models.find((x) => x.name === name);
  document.title = name ? `${name} · Tensorgate` : "Tensorgate";
  setText(byId("about"), `${state.version} · ${counted(state.workers, "worker")}`);
  setText(byId("title"), name || "All models");
  setNotice(byId("absent"), name && isCurrent && !model ? ABSENT : "");
  showLinks(state, name);
  showVersions(byId("versions"), model?.versions ?? []);
  showWarnings(isCurrent ? state.warnings : null, name);
  showNotLoaded(model);
  showTraffic(state, name, model);
  showSignature(model, choice, state.control_mode === "on-demand");
  byId("overview").hidden = Boolean(name);
  if (!name) showOverview(state);
}

function showConnection(tone, word, outage = "") {
  byId("connection").className = `state ${tone}`;
  setText(byId("connection"), word);
  byId("forget-key").hidden = !hasKey();
  setNotice(byId("outage"), outage);
}

function showAnswer() {
  const isUnlocking = !byId("locked").hidden;
  byId("locked").hidden = true;
  byId("console").hidden = false;
  if (state.is_ready) showConnection("good", "Ready");
  else showConnection("busy", state.is_started ? "Not ready" : "Starting");
  draw();
  if (isUnlocking) byId("title").focus();
}

function showOutage(error) {
  const cause = error instanceof Refusal ? `: ${error.message}` : "";
  const stale = state ? " What is shown is from its last answer." : "";
  showConnection("bad", "Offline", `The server does not answer${cause}. Trying again.${stale}`);
  redrawTraffic();
}

/** Resolves once the user has given a key. */
function askForKey() {
  setText(byId("key-problem"), hasKey() ? "The server does not accept that key." : "");
  setKey(null);
  showConnection("idle", "Locked");
  byId("console").hidden = true;
  byId("locked").hidden = false;
  byId("key").focus();
  return new Promise((resolve) => {
    byId("key-form").addEventListener("submit", resolve, { once: true });
  });
}

function pause() {
  return new Promise((resolve) => {
    endPause = resolve;
    setTimeout(resolve, READ_EVERY_MS);
  });
}

async function follow() {
  for (;;) {
    const asked = question();
    try {
      state = await read("state", asked);
    } catch (error) {
      history.interrupt();
      forgetSignature();
      if (error.status !== 401) showOutage(error);
      await (error.status === 401 ? askForKey() : pause());
      continue;
    }
    history.add(state, secondsNow());
    showAnswer();
    if (JSON.stringify(asked) === JSON.stringify(question())) await pause();
  }
}

byId("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  setKey(byId("key").value.trim());
  byId("key").value = "";
  setText(byId("key-problem"), "");
});

onClick(byId("forget-key"), () => {
  forgetAll();
  abandonDrafts();
  location.reload();
});

for (const part of ["version", "signature"]) {
  byId(part).addEventListener("change", ({ target }) => choose(part, target.value));
}

addEventListener("hashchange", ({ oldURL }) => {
  draw();
  if (choiceIn(new URL(oldURL)).model === choiceIn().model) return;
  byId("title").focus();
  endPause();
});

onClick(byId("skip"), () => byId(byId("locked").hidden ? "title" : "key").focus());
byId("search").addEventListener("input", () => endPause());
byId("api-docs").href = urlOf("/docs");
follow();
