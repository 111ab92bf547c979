"""The host's part in a step: it edits logits and takes logprobs, for the requests that ask for either.

A step that has no such request never comes here, and stays one graph.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from spec_exec.errors import SpecExecError, request_error
from spec_exec.executor.batch import ScheduledRequest
from spec_exec.executor.runner.step import StepLogits
from spec_exec.samplers.logits_processing import LogitEditor
from spec_exec.samplers.logprobs import score_tokens

_PROMPT_ROWS = 64  # whose logits are held at once


@dataclass
class _Rows:
    """One request's rows of a step. Node 0 is the anchor's, and node j that of draft j."""

    work: ScheduledRequest
    first_row: int
    logits: slice
    num_output: int  # tokens before the step
    drafts: list[int]
    parents: Sequence[int]  # of each draft
    raw_logits: Tensor | None = None
    errors: dict[int, Exception] = field(default_factory=dict)  # by node


class HostLogits:
    def __init__(self, batch: Sequence[ScheduledRequest]) -> None:
        self._rows = dict[int, _Rows]()  # by place in the batch
        first_row = first_logit = 0  # exact, as no request with a `row_range` comes before one that needs the host
        for index, work in enumerate(batch):
            request = work.request
            proposal = work.proposal
            count = work.num_drafts
            if request.lacks_prompt_logprobs or (work.num_logits and request.needs_logits):
                self._rows[index] = _Rows(
                    work,
                    first_row=first_row,
                    logits=slice(first_logit, first_logit + work.num_logits),
                    num_output=len(request.completion.token_ids),
                    drafts=proposal.tokens[:count] if proposal else [],
                    parents=proposal.parents[:count] if proposal else [],
                )
            first_row = first_row + work.num_rows
            first_logit = first_logit + work.num_logits

    def __bool__(self) -> bool:
        return bool(self._rows)

    def __call__(self, logits: StepLogits) -> None:
        for rows in self._rows.values():
            request = rows.work.request
            if request.lacks_prompt_logprobs:
                self._score_prompt(rows.work, rows.first_row, logits)
            if request.completion.wants_logprobs:
                rows.raw_logits = logits.read(rows.logits)
            if request.editor is not None and rows.work.num_logits:
                request.editor.catch_up(request.tokens)
                self._edit(rows, request.editor, edited := logits.read(rows.logits).cpu())
                logits.write(rows.logits, edited)

    def settle(self, paths: Tensor | None) -> None:
        """Runs once the requests have their tokens. `paths` gives the nodes that yielded them, if not a chain's."""
        for index, rows in self._rows.items():
            completion = rows.work.request.completion
            tokens = completion.token_ids[rows.num_output :]
            path = list(range(len(tokens) + 1)) if paths is None else paths[index].tolist()
            if completion.error is not None:
                completion.error = rows.errors.get(path[len(tokens)], completion.error)
            elif tokens and rows.raw_logits is not None:
                top_k = rows.work.request.params.logprobs or 0
                completion.add_logprobs(score_tokens(rows.raw_logits[path[: len(tokens)]], tokens, top_k))

    def _edit(self, rows: _Rows, editor: LogitEditor, logits: Tensor) -> None:
        """A failure poisons its row, and so counts only if the drafts that lead there are accepted."""
        paths: list[list[int] | None] = [[]]
        for node, row in enumerate(logits):
            if node:
                parent = rows.parents[node - 1]
                draft = rows.drafts[node - 1]
                before = paths[parent]
                paths.append([*before, draft] if before is not None and logits[parent, draft] > -torch.inf else None)
            if (path := paths[node]) is None:  # it cannot be reached
                continue
            try:
                editor.edit(row, path)
            except Exception as error:
                rows.errors[node] = (
                    error if isinstance(error, SpecExecError) else request_error("A logits processor failed", error)
                )
                row.fill_(torch.nan)

    def _score_prompt(self, work: ScheduledRequest, first_row: int, logits: StepLogits) -> None:
        """After preemption a chunk may repeat rows that are scored already."""
        request = work.request
        start = work.start
        scored = request.completion.prompt_logprobs
        top_k = request.params.prompt_logprobs or 0
        assert scored is not None
        while tokens := request.tokens[len(scored) : min(request.prompt_len, start + work.num_rows + 1)][:_PROMPT_ROWS]:
            row = first_row + len(scored) - 1 - start
            scored += score_tokens(logits.of_prompt(slice(row, row + len(tokens))), tokens, top_k)
