"""The host's part in the middle of a step, for the requests whose options the device cannot serve alone.

For a grammar it makes masks, while the target's pass runs. For a logits processor, a rare ban or the logprobs of a
prompt, it waits for that pass and works on the request's own rows. A step without such a request never comes here.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Self

import torch
from torch import Tensor

from spec_exec.errors import ConfigError, SpecExecError, request_error
from spec_exec.executor.batch import RequestResult, ScheduledBatch, ScheduledRequest
from spec_exec.executor.runner.outputs import StepLogits
from spec_exec.samplers.grammar import Grammar
from spec_exec.samplers.logits_processing import NO_TOKEN_LEFT, LogitEditor
from spec_exec.samplers.logprobs import TokenLogprobs, score_tokens
from spec_exec.samplers.token_set import TokenSet

_PROMPT_ROWS_AT_ONCE = 64  # bounds the memory that the logits of a prompt take


@dataclass
class _RequestLogits:
    """Where one request's rows are in a step, and what the host found in them.

    Its logits are numbered as nodes: node 0 is the anchor's row, and node j that of draft j.
    """

    entry: ScheduledRequest
    first_row: int  # among all of the step's rows
    logit_rows: slice  # among the rows that yield tokens
    raw_logits: Tensor | None = None  # before any edit, if the host scores the request
    prompt_logprobs: list[TokenLogprobs] = field(default_factory=list)
    errors: dict[int, Exception] = field(default_factory=dict)  # by node


class HostLogits:
    """The callback that one step hands its logits to, between the target's head and the sampler."""

    def __init__(self, requests: dict[int, _RequestLogits]) -> None:
        self._requests = requests  # by index in the batch

    @classmethod
    def for_batch(cls, batch: ScheduledBatch) -> Self | None:
        """Returns the callback, or `None` if no request of the batch needs one."""
        requests = {}
        # These offsets are exact, as no request with a `row_range` comes before one that needs the host.
        first_row = 0
        first_logit = 0
        for index, entry in enumerate(batch.entries):
            request = entry.request
            if request.lacks_prompt_logprobs or (entry.num_logits > 0 and request.needs_host_pass):
                requests[index] = _RequestLogits(entry, first_row, slice(first_logit, first_logit + entry.num_logits))
            first_row += entry.num_rows
            first_logit += entry.num_logits
        return cls(requests) if requests else None

    def __call__(self, logits: StepLogits) -> None:
        """Makes the masks. Then it scores prompts, keeps the logits that logprobs will need, and edits the rest."""
        for own in self._requests.values():
            request = own.entry.request
            if request.grammar is not None and own.entry.num_logits:
                request.grammar.catch_up(request.tokens, request.prompt_len)
                masks, own.errors = _mask_rows(request.grammar, own.entry)
                logits.mask(own.logit_rows, masks)

        for own in self._requests.values():
            request = own.entry.request
            if request.lacks_prompt_logprobs:
                own.prompt_logprobs = _score_prompt(own, logits)
            if request.is_scored_on_host:
                own.raw_logits = logits.read(own.logit_rows)
            if request.editor is not None and own.entry.num_logits:
                request.editor.catch_up(request.tokens)
                rows = logits.read(own.logit_rows).cpu()
                own.errors = _edit_rows(rows, request.editor, own.entry)
                logits.write(own.logit_rows, rows)

    def complete(self, index: int, result: RequestResult, paths: Tensor | None) -> RequestResult:
        """Returns a request's result with its logprobs, and with the error of an edit that its tokens ran into.

        `paths` gives the nodes that yielded each request's tokens, unless the drafts were chains.
        """
        own = self._requests.get(index)
        if own is None:
            return result
        path = list(range(len(result.tokens))) if paths is None else paths[index].tolist()
        valid_tokens = list(takewhile(lambda token: token >= 0, result.tokens))
        num_valid = len(valid_tokens)

        logprobs = result.logprobs
        if valid_tokens and own.raw_logits is not None:
            top_k = own.entry.request.params.logprobs or 0
            logprobs = score_tokens(own.raw_logits[path[:num_valid]], valid_tokens, top_k)
        error = own.errors.get(path[num_valid]) if num_valid < len(result.tokens) else None
        return replace(result, logprobs=logprobs, prompt_logprobs=own.prompt_logprobs, logits_error=error)


def _mask_rows(grammar: Grammar, entry: ScheduledRequest) -> tuple[Tensor, dict[int, Exception]]:
    """Returns each node's mask for the drafts that lead to it, as `[nodes, words]`, and the errors by node.

    After a failure the node allows no token, and so ends the request only if those drafts are accepted.
    """
    errors: dict[int, Exception] = {}
    nothing = TokenSet(b"", grammar.vocab_size)
    allowed = [nothing] * entry.num_logits
    for node, path in _reachable_nodes(entry, lambda parent, draft: draft in allowed[parent]):
        try:
            allowed[node] = grammar.allowed(path)
        except BaseException as error:
            errors[node] = _as_request_error("The grammar failed", error)
        if not allowed[node]:
            errors.setdefault(node, ConfigError(NO_TOKEN_LEFT))
    return torch.stack([tokens.as_words() for tokens in allowed]), errors


def _edit_rows(rows: Tensor, editor: LogitEditor, entry: ScheduledRequest) -> dict[int, Exception]:
    """Edits each node's logits for the drafts that lead to it, and returns the errors by node.

    A failure fills its row with NaN, and so ends the request only if those drafts are accepted.
    """
    errors: dict[int, Exception] = {}
    for node, path in _reachable_nodes(entry, lambda parent, draft: bool(rows[parent, draft] > -torch.inf)):
        try:
            editor.edit(rows[node], path)
        except BaseException as error:  # even `SystemExit`, which would otherwise end the executor for everyone
            errors[node] = _as_request_error("A logits processor failed", error)
            rows[node] = torch.nan
    return errors


def _reachable_nodes(entry: ScheduledRequest, allows: Callable[[int, int], bool]) -> Iterator[tuple[int, list[int]]]:
    """Yields each node that could be accepted, with the drafts that lead to it.

    `allows(parent, draft)` says whether a node could yield a token. It is asked only once that node has been yielded.
    """
    paths: dict[int, list[int]] = {0: []}
    yield 0, paths[0]
    for node in range(1, entry.num_logits):
        assert entry.drafts is not None
        parent = entry.drafts.parents[node - 1]
        draft = entry.drafts.tokens[node - 1]
        if parent in paths and allows(parent, draft):
            paths[node] = [*paths[parent], draft]
            yield node, paths[node]


def _as_request_error(what: str, error: BaseException) -> Exception:
    return error if isinstance(error, SpecExecError) else request_error(what, error)


def _score_prompt(own: _RequestLogits, logits: StepLogits) -> list[TokenLogprobs]:
    """Returns the logprobs of the prompt tokens that this chunk's rows predict, and that have none yet.

    After preemption, a chunk may repeat rows that were scored already.
    """
    request = own.entry.request
    assert request.output.prompt_logprobs is not None
    top_k = request.params.prompt_logprobs or 0
    chunk_start = own.entry.allocation.num_cached  # exact, as such a request never has a step in flight
    end = min(request.prompt_len, chunk_start + own.entry.num_rows + 1)

    scored = []
    for position in range(len(request.output.prompt_logprobs), end, _PROMPT_ROWS_AT_ONCE):
        tokens = request.tokens[position : min(end, position + _PROMPT_ROWS_AT_ONCE)]
        row = own.first_row + position - 1 - chunk_start  # the row before a token is the one that predicts it
        scored += score_tokens(logits.of_prompt(slice(row, row + len(tokens))), tokens, top_k)
    return scored
