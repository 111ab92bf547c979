// One streamed reply: its text with the accepted drafts coloured, its tokens, and its timing.

import { streamChat } from "./api.js";
import { element, followEnd } from "./dom.js";

/** A reply that writes itself into an element as it arrives. */
export class Reply {
  content = ""; // the answer, without any reasoning
  tokenIds = [];
  numAccepted = 0;
  finishReason = null;
  speculation = null; // the server's `speculative_decoding` object, once the reply has ended
  seconds = 0; // from the request to the latest token

  #target;
  #secondsToFirstChunk = 0;
  #numTokensInFirstChunk = 0;

  constructor(target) {
    this.#target = target;
  }

  /** The speed after the first token, which leaves out the prompt's time. It is null until it can be known. */
  get tokensPerSecond() {
    const seconds = this.seconds - this.#secondsToFirstChunk;
    return seconds > 0 ? (this.tokenIds.length - this.#numTokensInFirstChunk) / seconds : null;
  }

  /** A line of text with the reply's length, its time and its speed. */
  get summary() {
    const count = this.tokenIds.length;
    const parts = [`${count} ${count === 1 ? "token" : "tokens"} in ${this.seconds.toFixed(1)} s`];
    if (this.tokensPerSecond !== null) parts.push(`${this.tokensPerSecond.toFixed(1)} tokens/s`);
    return parts.join(" · ");
  }

  /** Sends a chat request with these fields, and calls `onProgress` whenever tokens have arrived. */
  async stream(fields, signal, onProgress) {
    const box = this.#target.closest(".scrolls");
    const startedAt = performance.now();
    for await (const choice of streamChat(fields, signal)) {
      this.#count(choice, (performance.now() - startedAt) / 1000);
      followEnd(box, () => {
        this.#write(choice);
        if (this.tokenIds.length) onProgress();
      });
    }
  }

  #count(choice, seconds) {
    this.content += choice.delta.content ?? "";
    this.numAccepted += choice.num_accepted_drafts ?? 0;
    this.finishReason = choice.finish_reason;
    this.speculation = choice.speculative_decoding ?? null;
    if (!choice.token_ids?.length) return;

    if (!this.tokenIds.length) {
      this.#secondsToFirstChunk = seconds;
      this.#numTokensInFirstChunk = choice.token_ids.length;
    }
    this.tokenIds.push(...choice.token_ids);
    this.seconds = seconds;
  }

  /** Appends a chunk's text, of which the first `accepted_text_length` code points came from accepted drafts. */
  #write({ delta, accepted_text_length: acceptedLength = 0 }) {
    const thought = [...(delta.reasoning_content ?? "")];
    const answer = [...(delta.content ?? "")];
    if (thought.length) {
      if (this.#target.lastChild?.className !== "thought") this.#target.append(element("div", "thought"));
      appendColoured(this.#target.lastChild, thought, acceptedLength);
    }
    appendColoured(this.#target, answer, Math.max(0, acceptedLength - thought.length));
  }
}

function appendColoured(target, codePoints, numAccepted) {
  const accepted = codePoints.slice(0, numAccepted).join("");
  const rest = codePoints.slice(numAccepted).join("");
  if (accepted) target.append(element("mark", "", accepted));
  if (rest) target.append(rest);
}
