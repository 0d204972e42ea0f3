// Polls the node, and says in what state it is.

import { byId, html, show } from "./dom.js";
import { problemsOf, showStore } from "./store.js";
import { drawTraffic, showTraffic } from "./traffic.js";

// Relative, for a proxy that adds a prefix. `fetch` refuses a base that has a password in it.
const BASE = location.origin + location.pathname;
const TIMEOUT_MS = 10_000;

class Refusal extends Error {}

async function read(route) {
  const response = await fetch(new URL(route, BASE), { signal: AbortSignal.timeout(TIMEOUT_MS) });
  if ([401, 403].includes(response.status)) throw new Refusal();
  if (!response.ok) throw new Error(`status ${response.status}`);
  return response.json();
}

function showState(state, tone, alerts, isCurrent) {
  Object.assign(byId("state"), { textContent: state, className: `badge ${tone}` });
  show(byId("alerts"), alerts.map((text) => html("p", { class: "alert" }, text)));
  document.body.classList.toggle("stale", !isCurrent);
}

function showAnswer({ node, release, problem, store }) {
  document.title = `${node} · embank`;
  byId("node-name").textContent = node === "embank" ? "" : node;
  byId("release").textContent = `release ${release}`;
  if (!store) return showState("not ready", "warn", [`The node is not ready: ${problem}`], false);
  showStore(store);
  const problems = problemsOf(store);
  const isReady = store.nodes.some(({ name, state }) => name === node && state === "up");
  if (!isReady) showState("not ready", "warn", problems, true);
  else if (problems.length > 0) showState("degraded", "warn", problems, true);
  else showState("serving", "good", [], true);
}

function showSilence() {
  showState("away", "bad", ["The node does not answer. This is what it last reported."], false);
}

let isRefused = false;

// A hidden tab asks nothing. After a refusal, each request would make the browser ask for a token.
async function poll(route, pauseAfter, onAnswer, onSilence) {
  while (!isRefused) {
    const start = performance.now();
    if (!document.hidden) {
      await read(route).then(onAnswer, (error) => {
        if (error instanceof Refusal) isRefused = true;
        else onSilence();
      });
    }
    await new Promise((resolve) => setTimeout(resolve, pauseAfter(performance.now() - start)));
  }
  showState("refused", "bad", ["The node refuses this page. Reload it to give a token."], false);
}

// A store that is slow to describe is asked less often.
poll("store.json", (took) => Math.min(1000 + 10 * took, 4000), showAnswer, showSilence);
poll("traffic.json", () => 1000, showTraffic, () => showTraffic(null));
addEventListener("resize", drawTraffic);
