"""The host's record of a request, from its arrival until its final response. It holds nothing on the device."""

import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from spec_exec.config.sampling_params import SamplingParams
from spec_exec.executor.messages import DEFAULT_PRIORITY, ExecutorResponse
from spec_exec.executor.requests.output_processor import OutputProcessor
from spec_exec.executor.requests.prediction import Prediction
from spec_exec.samplers.grammar import Grammar
from spec_exec.samplers.logits_processing import LogitEditor
from spec_exec.samplers.step_options import NO_OPTIONS, StepOptions

logger = logging.getLogger(__name__)

_LISTENER_SECONDS = 1  # after which a listener that is still running counts as hung

Listener = Callable[[ExecutorResponse], None]
"""A caller's function that takes each of a request's responses, on the executor's thread."""


@dataclass(eq=False, slots=True, kw_only=True)
class Request:
    """One sequence to generate, after `InputProcessor` has checked it. While it runs, it also has an `Allocation`."""

    id: int
    tokens: list[int]  # the prompt, then the delivered output
    prompt_len: int
    max_len: int  # the prompt plus `max_tokens`
    max_draft_len: int
    params: SamplingParams
    seed: int
    output: OutputProcessor
    step_options: StepOptions = NO_OPTIONS  # the edits and logprobs that the device serves
    grammar: Grammar | None = None  # whose masks the host makes for those edits
    editor: LogitEditor | None = None  # in their place, if any of the edits needs the host
    prediction: Prediction | None = None
    priority: float = DEFAULT_PRIORITY
    cache_salt: str | None = None
    streaming: bool = False
    listener: Listener | None = None
    drafts_shape_output: bool = False  # its tokens depend on which drafts are verified, as under rejection sampling

    # Written by `PagePool`: the hash of each of its full pages, as far as they were needed.
    page_keys: list[bytes] = field(default_factory=list)

    # Written by `Planner`: fading counts of its drafts that were right, and of how many were expected to be.
    draft_hits: float = 0.0
    expected_draft_hits: float = 0.0

    # Held while a response is sent. If a step hangs, another thread sends the final one.
    _responding: "threading.RLock" = field(default_factory=threading.RLock)

    @property
    def needs_full_drafts(self) -> bool:
        """Whether all of its drafts must be verified, so that timings cannot change its seeded or greedy tokens."""
        return self.drafts_shape_output and (self.params.seed is not None or self.params.is_greedy)

    @property
    def has_edits(self) -> bool:
        """Whether its logits are edited, on the device or on the host."""
        return self.step_options.edits is not None or self.editor is not None

    @property
    def is_scored_on_host(self) -> bool:
        """Whether it wants logprobs that the step does not compute."""
        return self.output.wants_logprobs and not self.step_options.num_scores

    @property
    def needs_host_pass(self) -> bool:
        """Whether the host has to mask, edit or score the logits of its output tokens."""
        return self.grammar is not None or self.editor is not None or self.is_scored_on_host

    @property
    def lacks_prompt_logprobs(self) -> bool:
        """Whether it asked for prompt logprobs, and some of its prompt has not been scored."""
        scored = self.output.prompt_logprobs
        return scored is not None and len(scored) < self.prompt_len

    def max_useful_drafts(self, num_tokens: int) -> int:
        """Returns the most drafts worth verifying at that length. The last token is always the target's own."""
        return max(0, min(self.max_draft_len, self.max_len - num_tokens - 1))

    def respond(self) -> None:
        """Sends the listener what is new since the last response. After the final one, it sends nothing."""
        with self._responding:
            listener = self.listener
            if listener is None:
                return
            response = self.output.take_response(self.id, self.prompt_len)
            if response.is_final:
                self.listener = None
            try:
                listener(response)
            except BaseException:  # one caller's callback must not stop the loop that serves the rest
                logger.exception("The listener of request %d failed", self.id)

    def end_now(self, error: Exception | None) -> None:
        """Sends the final response from any thread: with the error, or else as `cancelled`.

        It gives up if the request's own listener is what hangs.
        """
        if not self._responding.acquire(timeout=_LISTENER_SECONDS):
            return
        try:
            if error is not None:
                self.output.fail(error)
            elif not self.output.is_finished:
                self.output.finish("cancelled")
            self.respond()
        finally:
            self._responding.release()
