// The race: one prompt, with speculation and then without.
//
// The two run in turn, since in one batch each would wait for the other's share of every step. Speculation goes
// first, so that whatever a cold server costs is held against it.

import { fetchStats } from "./api.js";
import { element } from "./dom.js";
import { onPrompt } from "./prompt_form.js";
import { Reply } from "./reply.js";
import { judge } from "./verdict.js";

/** One side of the race: a reply, a bar for the time that it has taken, and a line of figures. */
class Lane {
  /** Takes over a lane's elements, and clears what an earlier race left in them. */
  constructor(root) {
    const text = root.querySelector(".text");
    this.reply = new Reply(text);
    this.meter = root.querySelector("meter");
    this.note = root.querySelector(".note");
    text.replaceChildren();
    this.note.replaceChildren();
    this.meter.value = 0;
  }

  /** Runs the request. A salt of its own keeps it from finding any earlier request's work in the server's caches. */
  async run(fields, signal, onProgress) {
    const salt = crypto.getRandomValues(new Uint32Array(4)).join("-");
    this.note.textContent = "Waiting for the first token";
    try {
      await this.reply.stream({ ...fields, cache_salt: salt }, signal, () => {
        this.note.textContent = this.reply.summary;
        onProgress();
      });
    } catch (error) {
      this.note.textContent = "Did not finish";
      throw error;
    }
  }
}

/** Makes the race's section work. */
export function setUpRace(section) {
  const { prompt, maxTokens } = section.querySelector("form").elements;
  const verdict = section.querySelector("#verdict");

  onPrompt(section, async (signal) => {
    const messages = [{ role: "user", content: prompt.value }];
    const fields = { messages, temperature: 0, max_tokens: maxTokens.valueAsNumber };
    const speculative = new Lane(section.querySelector("#speculative-lane"));
    const plain = new Lane(section.querySelector("#plain-lane"));
    const onProgress = () => drawTimes([speculative, plain]);
    verdict.replaceChildren();

    const before = await fetchStats();
    await speculative.run(fields, signal, onProgress);
    await plain.run({ ...fields, max_draft_len: 0 }, signal, onProgress);
    const after = await fetchStats();

    const findings = judge(speculative.reply, plain.reply, before, after);
    verdict.replaceChildren(...findings.map(({ tone, text }) => element("p", tone, text)));
  });
}

/** Draws the lanes' times to one scale, on which the longest fills its bar. */
function drawTimes(lanes) {
  const longest = Math.max(...lanes.map((lane) => lane.reply.seconds));
  for (const lane of lanes) lane.meter.value = longest ? lane.reply.seconds / longest : 0;
}
