"""One sequence at a time through a transformers model: its body, its head, and the rollback of its cache."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

_CACHE_NAMES = ("cache", "past_key_values", "cache_params")
_PIECE_LEN = 512  # eager attention's memory grows with the square of a pass


def keeps_states() -> bool:
    """Whether this version of transformers can roll back recurrent and compressed caches."""
    from transformers import Cache

    return len(inspect.signature(Cache.activate_past_recording).parameters) > 1


@dataclass
class History:
    """What a sequence has been through."""

    cache: Any = None  # the model makes it, of whatever class it needs
    length: int = 0
    is_recording: bool = False  # the last pass kept what `forget` needs


class Decoder:
    def __init__(self, model: Any, num_layers: int) -> None:
        self.model = model
        self.body = model.model if model.get_decoder() is model else model.get_decoder()
        self.piece_len = _PIECE_LEN  # the most tokens in one pass over a cache
        stacks = (each for each in self.body.modules() if isinstance(each, nn.ModuleList) and len(each) == num_layers)
        self._layers = next(stacks, None)
        self.device = torch.device("cpu") if model.device.type == "meta" else model.device  # offloaded weights are meta
        parameters = inspect.signature(self.body.forward).parameters
        self._cache_name = next((name for name in _CACHE_NAMES if name in parameters), "")
        if not self._cache_name:
            raise TypeError("its forward pass takes no cache")
        self._takes_positions = "position_ids" in parameters
        example = self.body(**self.inputs(torch.zeros(1, dtype=torch.int64), 0), use_cache=True)
        if self._cache_name not in example:
            raise TypeError("its forward pass returns no cache")
        self._output_class = type(example)
        self._state = example.last_hidden_state

    def inputs(self, tokens: Tensor, start: int) -> dict[str, Tensor]:
        """As `generate` gives them. Without positions, some families would count from 0 in every pass."""
        positions = {"position_ids": torch.arange(start, start + len(tokens), device=self.device)[None]}
        return {"input_ids": tokens[None].to(self.device)} | (positions if self._takes_positions else {})

    def run(
        self, tokens: Tensor, history: History, num_drafts: int | None = None, taps: Sequence[int] = ()
    ) -> list[Tensor]:
        """The body's output, then the taps, as `[tokens, features]`. Up to `num_drafts` may then be forgotten."""
        first = len(tokens) if num_drafts else self.piece_len if history.length else _PIECE_LEN
        passes = [self._pass(tokens[:first], history, num_drafts, taps)]
        for start in range(first, len(tokens), self.piece_len):
            self.forget(history, 0)
            passes.append(self._pass(tokens[start : start + self.piece_len], history, num_drafts, taps))
        return [torch.cat(parts) for parts in zip(*passes, strict=True)]

    def forget(self, history: History, count: int) -> None:
        """Follows every pass, as it also drops what was recorded."""
        if history.is_recording:
            history.cache.crop(-count)
            history.length -= count

    def logits(self, hidden: Tensor) -> Tensor:
        """Runs the model with its body's output given, since families cap and scale logits each in their own way."""
        output = self._output_class(last_hidden_state=hidden[None].to(self._state))
        tokens = torch.zeros(1, len(hidden), dtype=torch.int64, device=self.device)
        own = vars(self.body).get("forward")  # accelerate puts one there
        self.body.forward = lambda *_, **__: output
        try:
            logits: Tensor = self.model(input_ids=tokens, use_cache=False).logits
        finally:
            del self.body.forward
            if own is not None:
                self.body.forward = own
        return logits[0].float()

    def _pass(self, tokens: Tensor, history: History, num_drafts: int | None, taps: Sequence[int]) -> list[Tensor]:
        history.is_recording = num_drafts is not None and history.cache is not None
        if history.is_recording:
            history.cache.activate_past_recording(**{"recurrent_states_to_keep": num_drafts} if keeps_states() else {})
        with self._tapping(taps) as tapped:
            inputs = self.inputs(tokens, history.length) | {self._cache_name: history.cache}
            output = self.body(**inputs, use_cache=True)
        history.cache, history.length = output[self._cache_name], history.length + len(tokens)
        return [output.last_hidden_state[0].float(), *(tapped[tap] for tap in taps)]

    @contextmanager
    def _tapping(self, taps: Sequence[int]) -> Iterator[dict[int, Tensor]]:
        tapped: dict[int, Tensor] = {}

        def keep(tap: int, states: Any) -> None:
            tapped[tap] = (
                (states[0] if isinstance(states, tuple) else states)[0].flatten(1).to(torch.float32, copy=True)
            )

        with ExitStack() as hooks:
            for tap in taps:
                if self._layers is None:
                    raise TypeError("its layers are not one list, so their states cannot be read")
                if tap == len(self._layers):
                    hook = self._layers[-1].register_forward_hook(lambda _, args, output, tap=tap: keep(tap, output))
                else:
                    hook = self._layers[tap].register_forward_pre_hook(
                        lambda _, args, named, tap=tap: keep(tap, args or named["hidden_states"]), with_kwargs=True
                    )
                hooks.callback(hook.remove)
            yield tapped
