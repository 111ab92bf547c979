// The link to the server: the polling of its statistics, the indicator in the header, and the form for the API key.

import { fetchStats, hasApiKey, setApiKey } from "./api.js";
import { setText } from "./dom.js";

const POLL_MILLISECONDS = 1000;
const STATE_LABELS = { live: "Live", locked: "Needs the API key", offline: "Offline, retrying" };

/** Calls `onStats` with the server's statistics about once a second, for as long as the page is open and in view. */
export async function watchServer(onStats) {
  while (true) {
    if (document.hidden) await nextEvent(document, "visibilitychange");
    try {
      onStats(await fetchStats());
      showState("live");
    } catch (error) {
      if (error.status === 401) {
        showState("locked");
        await askForKey();
        continue;
      }
      showState("offline");
    }
    await new Promise((resolve) => setTimeout(resolve, POLL_MILLISECONDS));
  }
}

function showState(state) {
  document.body.dataset.connection = state;
  setText(document.querySelector("#connection"), STATE_LABELS[state]);

  const form = document.querySelector("#key-form");
  if (state === "live" && form.contains(document.activeElement)) document.querySelector("#chat textarea").focus();
  form.hidden = state !== "locked";
}

/** Waits until the user has entered an API key. */
async function askForKey() {
  const input = document.querySelector("#key");
  const note = hasApiKey() ? "The server refused that key." : "This server needs a key. Only this tab keeps it.";
  setText(document.querySelector("#key-note"), note);
  input.focus();

  input.form.onsubmit = (event) => event.preventDefault();
  await nextEvent(input.form, "submit");
  setApiKey(input.value.trim());
  input.value = "";
}

function nextEvent(target, type) {
  return new Promise((resolve) => target.addEventListener(type, resolve, { once: true }));
}
