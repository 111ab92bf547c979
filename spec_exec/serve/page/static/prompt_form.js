// The behaviour that the forms of the chat and the race share: their keys, their buttons and their errors.

/**
 * Makes a section's form call `run(signal)`, where the signal is aborted by the Stop button or by Escape.
 *
 * The page runs one thing at a time, so that a chat cannot slow one side of a race.
 */
export function onPrompt(section, run) {
  const form = section.querySelector("form");
  const errorLine = section.querySelector(".error");
  const { prompt, start, stop } = form.elements;
  let controller = null;

  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    if (start.disabled || !prompt.value.trim()) return;
    controller = new AbortController();
    errorLine.textContent = "";
    setRunning(form, true);
    try {
      await run(controller.signal);
    } catch (error) {
      if (!controller.signal.aborted) errorLine.textContent = error.message;
    } finally {
      setRunning(form, false);
    }
  });

  prompt.addEventListener("keydown", (event) => {
    // While an input method composes a word, Enter belongs to it.
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    form.requestSubmit();
  });

  stop.addEventListener("click", () => controller.abort());
  document.addEventListener("keydown", (event) => {
    if (event.key === "Escape" && !event.isComposing) controller?.abort();
  });
}

/** Swaps a form's own button for Stop, or back, and passes the keyboard's focus from one to the other. */
function setRunning(form, isRunning) {
  const { start, stop } = form.elements;
  const leaving = isRunning ? start : stop;
  const arriving = isRunning ? stop : start;
  const hadFocus = document.activeElement === leaving;

  for (const button of document.querySelectorAll("[name=start], [name=clear]")) button.disabled = isRunning;
  leaving.hidden = true;
  arriving.hidden = false;
  if (hadFocus) arriving.focus();
}
