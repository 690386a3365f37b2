// Reads the server's state every second, and shows the page that the address names.

import { Refusal, hasKey, read, setKey, urlOf } from "./api.js";
import { byId, setText } from "./dom.js";
import { History } from "./traffic/history.js";
import { showLinks, showTable, showVersions } from "./models.js";
import { secondsNow, showPlots } from "./traffic/plots.js";
import { forgetSignature, showSignature } from "./signature.js";
import { count, counted } from "./units.js";

const READ_EVERY_MS = 1000;

const history = new History();
let state = null;

/** The model, version and signature are in the address, for links and the Back button. */
const choice = (url = location) => new URLSearchParams(url.hash.slice(1));

function draw() {
  if (!state) return;
  const name = choice().get("model") ?? "";
  const model = state.models.find((candidate) => candidate.name === name);
  const traffic = name ? model?.traffic : state.traffic;
  document.title = name ? `${name} · Tensorgate` : "Tensorgate";
  setText(byId("about"), `${state.version} · ${counted(state.workers, "worker")}`);
  setText(byId("title"), name || "All models");
  setText(byId("absent"), "The server has no model of this name. It appears here if it comes.");
  byId("absent").hidden = Boolean(traffic);
  byId("traffic").hidden = !traffic;
  byId("replicas").hidden = !history.hasManySources;
  byId("overview").hidden = Boolean(name);
  showLinks(state.models, name);
  showVersions(byId("versions"), model?.versions ?? []);
  showSignature(model, choice());
  if (!name) showTable(state);
  if (!traffic) return;
  const { requests, failures, waiting } = traffic;
  const counts = [counted(requests, "request"), `${count(failures)} failed`];
  setText(byId("counts"), [...counts, `${count(waiting)} waiting`].join(" · "));
  showPlots(history.pointsOf(name));
}

function showConnection(tone, word, outage = "") {
  byId("connection").className = `state ${tone}`;
  setText(byId("connection"), word);
  byId("forget-key").hidden = !hasKey();
  byId("outage").hidden = !outage;
  setText(byId("outage"), outage);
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
  if (state) showPlots(history.pointsOf(choice().get("model") ?? ""));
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

async function follow() {
  for (;;) {
    try {
      state = await read("state");
    } catch (error) {
      history.interrupt();
      forgetSignature();
      if (error.status === 401) {
        await askForKey();
        continue;
      }
      showOutage(error);
      await pause();
      continue;
    }
    history.add(state, secondsNow());
    showAnswer();
    await pause();
  }
}

const pause = () => new Promise((resolve) => setTimeout(resolve, READ_EVERY_MS));

byId("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  setKey(byId("key").value.trim());
  byId("key").value = "";
  setText(byId("key-problem"), "");
});

byId("forget-key").addEventListener("click", () => {
  setKey(null);
  location.reload();
});

for (const part of ["version", "signature"]) {
  byId(part).addEventListener("change", ({ target }) => {
    const changed = choice();
    if (target.value) changed.set(part, target.value);
    else changed.delete(part);
    location.replace(`#${changed}`);
  });
}

addEventListener("hashchange", ({ oldURL }) => {
  draw();
  if (choice(new URL(oldURL)).get("model") !== choice().get("model")) byId("title").focus();
});

byId("skip").addEventListener("click", () => byId(byId("locked").hidden ? "title" : "key").focus());
byId("filter").addEventListener("input", draw);
byId("api-docs").href = urlOf("/docs");
follow();
