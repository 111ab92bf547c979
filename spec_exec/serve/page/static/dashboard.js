// The header's description of the model, and the four figures, all from the replies of `GET /stats`.

import { setText } from "./dom.js";
import { drawBars, drawTimeline, WINDOW_SECONDS } from "./plots.js";

// Two readings further apart than this are from either side of a pause, and say nothing of any one moment.
const MAX_GAP_SECONDS = 15;

let previous = null;
let samples = [];

/** Shows a new reading of the server's statistics. */
export function showStats(stats) {
  setText(document.querySelector("#model"), stats.model);
  setText(document.querySelector("#drafter"), stats.mode ? `drafter: ${stats.drafter ?? stats.mode}` : "no drafter");
  record(stats);
  showThroughput(stats);
  showAcceptance(stats);
  showDraftLength(stats);
  showKvCache(stats);
}

/** Adds a sample of what has happened since the previous reading. The server's own counts only ever grow. */
function record(stats) {
  const time = stats.uptime_seconds;
  const seconds = previous ? time - previous.uptime_seconds : 0;
  const follows = seconds > 0 && seconds < MAX_GAP_SECONDS && stats.generated_tokens >= previous.generated_tokens;
  if (follows) {
    const numRounds = stats.decoding_rounds - previous.decoding_rounds;
    const numDrafts = sum(stats.drafted_by_position) - sum(previous.drafted_by_position);
    samples.push({
      time,
      throughput: (stats.generated_tokens - previous.generated_tokens) / seconds,
      draftLength: numRounds ? numDrafts / numRounds : null,
      kvPages: stats.kv_pages_used,
    });
    samples = samples.filter((sample) => sample.time >= time - WINDOW_SECONDS);
  } else {
    samples = []; // the server has restarted, or the page was out of view
  }
  previous = stats;
}

function showThroughput(stats) {
  const latest = samples.at(-1)?.throughput ?? 0;
  const note = `${stats.num_running} running, ${stats.num_waiting} waiting`;
  drawTimeline(caption("#throughput", `${latest.toFixed(1)} tokens/s`, note), series("throughput"));
}

function showAcceptance(stats) {
  const numSteps = stats.drafted_by_position[0] ?? 0; // that verified at least one draft
  const reading = numSteps ? `${(1 + sum(stats.accepted_by_position) / numSteps).toFixed(2)} tokens` : "no drafts";
  const bars = stats.drafted_by_position.map((numVerified, position) => ({
    verified: numVerified / (numSteps || 1),
    accepted: stats.accepted_by_position[position] / (numSteps || 1),
  }));
  drawBars(caption("#acceptance", reading), bars);
}

function showDraftLength(stats) {
  const latest = samples.at(-1)?.draftLength ?? null;
  const reading = latest === null ? "idle" : `${latest.toFixed(1)} a step`;
  const note = stats.speedup ? `The planner puts the speed-up at ${stats.speedup.toFixed(2)}×` : "Drafts in each step";
  drawTimeline(caption("#draft-length", reading, note), series("draftLength"));
}

function showKvCache(stats) {
  const percent = (100 * stats.kv_pages_used) / (stats.kv_pages_total || 1);
  const note = `${percent.toFixed(1)}% of the cache is in use`;
  const reading = `${stats.kv_pages_used} of ${stats.kv_pages_total} pages`;
  drawTimeline(caption("#kv-cache", reading, note), series("kvPages"));
}

/** Sets a figure's reading, and its note if one is given. Returns the element to draw its plot in. */
function caption(selector, reading, note) {
  const figure = document.querySelector(selector);
  setText(figure.querySelector(".reading"), reading);
  if (note) setText(figure.querySelector(".note"), note);
  return figure.querySelector(".plot");
}

/** Returns one field of every sample, with the sample's age in seconds. */
function series(field) {
  return samples.map((sample) => ({ age: previous.uptime_seconds - sample.time, value: sample[field] }));
}

function sum(numbers) {
  return numbers.reduce((total, number) => total + number, 0);
}
