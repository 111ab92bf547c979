"""The host's record of a request: integers and lists, no tensors."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field

from spec_exec.config.sampling_params import SamplingParams
from spec_exec.executor.completion import Completion
from spec_exec.executor.messages import DEFAULT_PRIORITY, ExecutorResponse
from spec_exec.executor.prediction import Prediction
from spec_exec.samplers.editor import LogitEditor

logger = logging.getLogger(__name__)

Listener = Callable[[ExecutorResponse], None]


@dataclass(eq=False, slots=True)
class Residence:
    """A request's hold on the device, from admission until it finishes or is preempted."""

    slot: int
    pages: list[int]
    num_cached: int  # positions with valid target KV
    num_draft_cached: int  # positions with valid drafter KV
    is_prefilling: bool = True
    is_uploaded: bool = False
    num_pages_uploaded: int = 0
    num_pages_published: int = 0
    num_draft_pages_published: int = 0
    num_drafts: int = 0  # ready for the next step; once it is scheduled, those that it verifies
    host_drafts: list[int] | None = None  # those drafts, if they did not come from the device
    are_predicted: bool = False  # they came from the request's prediction


@dataclass(eq=False, slots=True, kw_only=True)
class Request:
    id: int
    tokens: list[int]  # the prompt, then the delivered output
    prompt_len: int
    max_len: int
    max_draft_len: int
    params: SamplingParams
    seed: int
    completion: Completion
    editor: LogitEditor | None = None
    prediction: Prediction | None = None
    priority: float = DEFAULT_PRIORITY
    cache_salt: str | None = None
    streaming: bool = False
    listener: Listener | None = None
    residence: Residence | None = None
    page_keys: list[bytes] = field(default_factory=list)  # filled in as far as they were needed

    @property
    def running(self) -> Residence:
        if self.residence is None:
            raise RuntimeError(f"request {self.id} is not running")
        return self.residence

    @property
    def num_predicted(self) -> int:
        return self.running.num_drafts * self.running.are_predicted

    @property
    def needs_logits(self) -> bool:
        return self.editor is not None or self.completion.wants_logprobs

    @property
    def lacks_prompt_logprobs(self) -> bool:
        scored = self.completion.prompt_logprobs
        return scored is not None and len(scored) < self.prompt_len

    def useful_drafts(self, num_tokens: int) -> int:
        """The most drafts worth verifying at that length. The last token is always the target's own."""
        return max(0, min(self.max_draft_len, self.max_len - num_tokens - 1))

    def commit(self, tokens: list[int]) -> None:
        residence = self.running
        self.tokens += self.completion.add_step(
            tokens, residence.num_drafts, self.max_draft_len, residence.are_predicted
        )
        residence.num_cached, residence.is_prefilling = len(self.tokens) - 1, False
        residence.num_drafts, residence.host_drafts, residence.are_predicted = 0, None, False

    def respond(self) -> None:
        response = self.completion.take_response(self.id, self.prompt_len)
        try:
            if self.listener is not None:
                self.listener(response)
        except Exception:  # one caller's callback must not stop the loop that serves the rest
            logger.exception("The listener of request %d failed", self.id)
