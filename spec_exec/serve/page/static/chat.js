// The chat: a conversation whose replies stream in with their accepted drafts coloured.

import { element } from "./dom.js";
import { onPrompt } from "./prompt_form.js";
import { Reply } from "./reply.js";

/** Makes the chat's section work. */
export function setUpChat(section) {
  const log = section.querySelector("#messages");
  const { prompt, temperature, maxTokens, clear } = section.querySelector("form").elements;
  let history = [];

  onPrompt(section, async (signal) => {
    const question = prompt.value;
    const messages = [...history, { role: "user", content: question }];
    const fields = { messages, temperature: temperature.valueAsNumber, max_tokens: maxTokens.valueAsNumber };
    const { turn, answer, note } = appendTurn(log, question);
    const reply = new Reply(answer);
    prompt.value = "";
    try {
      await reply.stream(fields, signal, () => (note.textContent = describe(reply)));
    } finally {
      turn.removeAttribute("aria-busy");
      if (reply.tokenIds.length || reply.finishReason) {
        history = [...messages, { role: "assistant", content: reply.content }];
        if (!reply.finishReason) note.append(" · cut short");
      } else {
        // Nothing came back, so the question returns to the box, where it can be edited and sent again.
        turn.remove();
        prompt.value = [question, prompt.value].filter(Boolean).join("\n");
      }
    }
  });

  clear.addEventListener("click", () => {
    history = [];
    log.replaceChildren();
    section.querySelector(".error").textContent = "";
    prompt.focus();
  });
}

/** Adds a question to the log, and returns the elements of its turn, of its answer, and of the line under that. */
function appendTurn(log, question) {
  const answer = element("div", "text answer");
  const note = element("p", "note", "Waiting for the first token");
  const turn = element("div", "turn", element("div", "text question", question), answer, note);
  turn.setAttribute("aria-busy", "true"); // so that a screen reader waits for the whole reply
  log.append(turn);
  log.scrollTop = log.scrollHeight;
  return { turn, answer, note };
}

function describe(reply) {
  const parts = [reply.summary];
  if (reply.numAccepted) parts.push(`${Math.round((100 * reply.numAccepted) / reply.tokenIds.length)}% from drafts`);
  if (reply.finishReason === "length") parts.push("reached the limit");
  return parts.join(" · ");
}
