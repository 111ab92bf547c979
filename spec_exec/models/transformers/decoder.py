"""Runs one sequence at a time through a transformers model: its body, its head, and the rollback of its cache."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

_CACHE_NAMES = ("cache", "past_key_values", "cache_params")  # what families call the cache, going in and coming out
_PIECE_LEN = 512  # the most tokens in one pass, as eager attention's memory grows with their square


def can_roll_back_states() -> bool:
    """Returns whether this version of transformers can roll back recurrent and compressed caches."""
    from transformers import Cache

    parameters = inspect.signature(Cache.activate_past_recording).parameters
    return len(parameters) > 1  # beside `self`, such versions take the number of states to keep


@dataclass
class History:
    """One sequence's cache, and how many tokens are in it."""

    cache: Any = None  # the model makes it, of whatever class it needs
    length: int = 0
    is_recording: bool = False  # whether the last pass kept what `Decoder.forget` needs
    num_left_out: int = 0  # the last drafts, which count in `length` but which `Decoder.verify` kept from the cache


class Decoder:
    """One interface over transformers' causal language models, whose families differ in names and arguments.

    The *body* is the model without its head: it turns tokens into hidden states.
    """

    def __init__(self, model: Any, num_layers: int) -> None:
        self.model = model
        self.body = model.model if model.get_decoder() is model else model.get_decoder()
        self.device = torch.device("cpu") if model.device.type == "meta" else model.device  # offloaded weights are meta
        self.piece_len = _PIECE_LEN  # the most tokens in one pass over a cache that is not empty
        self._layers = _find_layers(self.body, num_layers)

        parameters = inspect.signature(self.body.forward).parameters
        cache_names = [name for name in _CACHE_NAMES if name in parameters]
        if not cache_names:
            raise TypeError("its forward pass takes no cache")
        self._cache_name = cache_names[0]
        self._takes_positions = "position_ids" in parameters

        # A pass over one token shows the form of the body's output, which `logits` has to imitate.
        one_token = torch.zeros(1, dtype=torch.int64)
        example = self.body(**self.inputs(one_token, start=0), use_cache=True)
        if self._cache_name not in example:
            raise TypeError("its forward pass returns no cache")
        self._output_class = type(example)
        self._example_hidden = example.last_hidden_state  # for its dtype and device

    def inputs(self, tokens: Tensor, start: int) -> dict[str, Tensor]:
        """Returns the model's arguments for `tokens` from position `start` on, as transformers' `generate` gives them.

        Without the positions, some families would count from 0 in every pass.
        """
        inputs = {"input_ids": tokens[None].to(self.device)}
        if self._takes_positions:
            inputs["position_ids"] = torch.arange(start, start + len(tokens), device=self.device)[None]
        return inputs

    def run(
        self, tokens: Tensor, history: History, num_drafts: int | None = None, taps: Sequence[int] = ()
    ) -> list[Tensor]:
        """Appends `tokens` to a sequence. Returns the body's output and then each tap, all as `[tokens, features]`.

        Up to `num_drafts` of the tokens may then be forgotten. With None, nothing is recorded for that.
        """
        if num_drafts:
            first_len = len(tokens)  # only the last pass can be rolled back, so drafts go through in one
        elif history.length == 0:
            first_len = _PIECE_LEN  # with nothing cached, even a model whose `piece_len` is 1 takes many tokens
        else:
            first_len = self.piece_len

        passes = [self._run_piece(tokens[:first_len], history, num_drafts, taps)]
        for start in range(first_len, len(tokens), self.piece_len):
            self.forget(history, count=0)
            piece = tokens[start : start + self.piece_len]
            passes.append(self._run_piece(piece, history, num_drafts, taps))
        return [torch.cat(pieces) for pieces in zip(*passes, strict=True)]

    def verify(self, tokens: Tensor, history: History, taps: Sequence[int] = ()) -> list[Tensor]:
        """Does what `run` does for an anchor and its drafts, and keeps a draft's NaN from the rows before it.

        transformers masks a key by arithmetic, so one NaN spoils all rows of a pass. The pass is then repeated with
        fewer drafts until it is finite. The rows that are left out are NaN, as they would be in plain decoding.
        """
        num_run = len(tokens)
        results = self.run(tokens, history, num_run, taps)
        while num_run > 1 and not results[0].isfinite().all():
            self.forget(history, num_run)
            num_run -= 1
            results = self.run(tokens[:num_run], history, num_run, taps)

        history.num_left_out = len(tokens) - num_run
        history.length += history.num_left_out
        return [F.pad(states, (0, 0, 0, history.num_left_out), value=torch.nan) for states in results]

    def forget(self, history: History, count: int) -> None:
        """Removes the last `count` tokens from a sequence.

        It must follow every pass, even with a `count` of 0, as it also drops what the pass recorded.
        """
        if history.is_recording:
            history.cache.crop(-max(0, count - history.num_left_out))
            history.length -= count
            history.num_left_out = 0

    def logits(self, hidden: Tensor) -> Tensor:
        """Returns `[rows, vocab]` logits for the body's `[rows, features]` output.

        Families cap and scale logits each in their own way, so the whole model is run, with its body stubbed out.
        """
        body_output = self._output_class(last_hidden_state=hidden[None].to(self._example_hidden))
        dummy_tokens = torch.zeros(1, len(hidden), dtype=torch.int64, device=self.device)
        with _returning(self.body, body_output):
            logits: Tensor = self.model(input_ids=dummy_tokens, use_cache=False).logits
        return logits[0].float()

    def _run_piece(self, tokens: Tensor, history: History, num_drafts: int | None, taps: Sequence[int]) -> list[Tensor]:
        """Does the work of `run` for as many tokens as one forward pass takes."""
        history.is_recording = num_drafts is not None and history.cache is not None
        if history.is_recording:
            if can_roll_back_states():
                history.cache.activate_past_recording(recurrent_states_to_keep=num_drafts)
            else:
                history.cache.activate_past_recording()

        inputs = self.inputs(tokens, history.length)
        inputs[self._cache_name] = history.cache
        with self._tapping(taps) as tapped:
            output = self.body(**inputs, use_cache=True)
        history.cache = output[self._cache_name]
        history.length += len(tokens)

        hidden = output.last_hidden_state[0].float()
        tap_states = [tapped[tap] for tap in taps]
        return [hidden, *tap_states]

    @contextmanager
    def _tapping(self, taps: Sequence[int]) -> Iterator[dict[int, Tensor]]:
        """Yields a dict, which a forward pass inside the block fills with the states of each tap."""
        tapped: dict[int, Tensor] = {}
        with ExitStack() as hooks:
            for tap in taps:
                if self._layers is None:
                    raise TypeError("its layers are not one list, so their states cannot be read")
                hook = _hook_tap(self._layers, tap, tapped)
                hooks.callback(hook.remove)
            yield tapped


def _find_layers(body: nn.Module, num_layers: int) -> nn.ModuleList | None:
    """Returns the body's list of decoder layers, which is told by its length, since families name it differently."""
    for module in body.modules():
        if isinstance(module, nn.ModuleList) and len(module) == num_layers:
            return module
    return None


def _hook_tap(layers: nn.ModuleList, tap: int, tapped: dict[int, Tensor]) -> RemovableHandle:
    """Has each pass copy a tap into `tapped`. Tap t is the input of layer t; the last is the last layer's output."""

    def keep(states: Any) -> None:
        if isinstance(states, tuple):
            states = states[0]
        # The batch has one sequence. Hyper-connections add a dimension, which is flattened into the features.
        tapped[tap] = states[0].flatten(1).to(torch.float32, copy=True)

    def keep_input(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        keep(args if args else kwargs["hidden_states"])

    def keep_output(layer: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        keep(output)

    if tap == len(layers):
        return layers[-1].register_forward_hook(keep_output)
    return layers[tap].register_forward_pre_hook(keep_input, with_kwargs=True)


@contextmanager
def _returning(module: Any, output: Any) -> Iterator[None]:
    """Makes a module's forward pass return `output` at once, for the length of the block."""
    instance_forward = vars(module).get("forward")  # accelerate puts one on the instance, which must be restored
    module.forward = lambda *_, **__: output
    try:
        yield
    finally:
        del module.forward
        if instance_forward is not None:
            module.forward = instance_forward
