"""Compares a back end's kernels with the reference's while they run, on whatever inputs a model gives them."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from spec_exec.errors import SpecExecError
from spec_exec.kernels.combinations import Combination
from spec_exec.kernels.indexing import Lengths
from spec_exec.kernels.interface import AttentionLayout, KvCache
from spec_exec.kernels.options import TokenScores
from spec_exec.kernels.packed import GroupedWeight, LinearWeight
from spec_exec.kernels.ragged import Ragged
from spec_exec.kernels.reference import ReferenceKernels
from spec_exec.kernels.sparse import Reading, Source

Arguments = dict[str, Any]  # of one call, by name

# The most by which a result may differ, as a share of its norm. Rounding makes a tenth of it, and a fault far more.
_TOLERANCE = 0.05
_MAX_COMPARED_ENTRIES = 1 << 13
_KERNELS = (
    "embed",
    "linear",
    "grouped_linear",
    "route",
    "mix",
    "rms_norm",
    "combine",
    "take_rows",
    "rotary",
    "rotate",
    "rope_and_cache",
    "cache_latent",
    "attention",
    "edit_logits",
    "score_tokens",
    "filter_logits",
    "gumbel_argmax",
    "top_share",
    "gumbel_at",
    "uniform",
    "count_matches",
    "walk_tree",
)
_INDEX_KERNELS = ("gather", "row_bounds", "divide_rows", "stored_rows", "causal_places", "append_tokens", "advance")
_DELTA_NET_KERNELS = ("short_convolution", "delta_rule")
_SPARSE_KERNELS = ("layer_norm", "cache_entries", "compress", "select", "attend")
_STREAM_KERNELS = ("project", "read", "write")
_MATMULS = ("linear", "grouped_linear")
_CACHE_WRITERS = ("rope_and_cache", "cache_latent")
_TENSOR_WRITERS = {"edit_logits": "logits", "row_bounds": "num_drafts", "append_tokens": "token_table"}


class WrongResultError(SpecExecError, RuntimeError):
    """The error for a kernel or a graph that does not compute what it should on this device."""


@contextmanager
def checked_against_reference(kernels: ReferenceKernels) -> Iterator[set[str]]:
    """Checks each kernel the first time that it meets each shape and format, and yields the names of those checked.

    The back end must hold weights and caches as the reference does. A difference raises `WrongResultError`.
    """
    reference = ReferenceKernels(kernels.dtype, 1, kernels.device, has_fp8_cache=kernels.has_fp8_cache)
    checker = _Checker()
    owners = [
        (kernels, reference, _KERNELS),
        (kernels.indexing, reference.indexing, _INDEX_KERNELS),
        (kernels.delta_net, reference.delta_net, _DELTA_NET_KERNELS),
        (kernels.sparse, reference.sparse, _SPARSE_KERNELS),
        (kernels.streams, reference.streams, _STREAM_KERNELS),
    ]
    for own, expected, names in owners:
        for name in names:
            setattr(own, name, partial(checker.call, name, getattr(own, name), getattr(expected, name)))
    try:
        yield checker.names
    finally:
        for own, _, names in owners:
            for name in names:
                delattr(own, name)


def is_close(actual: Tensor, expected: Tensor) -> bool:
    """Returns whether integers are equal, or floats are the same but for rounding.

    If the expected floats have overflowed or hold NaN, nothing can be told. But -inf must match: it excludes a token.
    """
    if not expected.is_floating_point():
        return torch.equal(actual, expected)
    actual = actual.double()
    expected = expected.double()
    is_finite = expected.isfinite()
    if not (expected < torch.inf).all():
        return True
    error = (actual - expected)[is_finite].norm()
    return torch.equal(actual.isfinite(), is_finite) and bool(error <= _TOLERANCE * expected[is_finite].norm() + 1e-6)


class _Checker:
    """The record of which calls have been checked."""

    def __init__(self) -> None:
        self.names: set[str] = set()
        self._seen: set[tuple[str, str]] = set()

    def call(self, name: str, own: Callable[..., Any], reference: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Returns `own(*args, **kwargs)`, after comparing it with the reference's result if the call is a new kind."""
        arguments = inspect.signature(own).bind(*args, **kwargs).arguments
        kinds = ", ".join(f"{key}: {kind}" for key, value in arguments.items() if (kind := _kind_of(value)))
        if (name, kinds) in self._seen:
            return own(**arguments)
        self._seen.add((name, kinds))
        self.names.add(name)

        copies = arguments | _copies_of_outputs(name, arguments)
        expected = _effects(name, copies, reference(**copies))
        result = own(**arguments)
        has_overflowed = name in _MATMULS and not expected[0].isfinite().all()  # the reference's products are 16-bit
        if not (has_overflowed or all(map(is_close, _effects(name, arguments, result), expected))):
            raise WrongResultError(
                f"The kernel {name} gives a wrong result on this device, for {kinds}. Try another version of triton, "
                "and report it. `enable_self_check: false` starts all the same."
            )
        return result


def _kind_of(argument: object) -> str | None:
    """Returns, in words, what may make a kernel take another path for this argument."""
    if isinstance(argument, Tensor):
        return str(list(argument.shape))
    if isinstance(argument, LinearWeight | GroupedWeight):
        weight_format = argument.format.name if argument.format.is_quantised else "floats"
        return f"{argument.out_features} x {argument.in_features} in {weight_format}"
    if isinstance(argument, KvCache):
        return str(argument.shape)
    if isinstance(argument, Source):
        return _kind_of(argument.cache)
    if isinstance(argument, Reading):
        return " and ".join(filter(None, map(_kind_of, argument)))
    if isinstance(argument, AttentionLayout):
        return "a tree" if argument.tree else None
    if isinstance(argument, Combination):
        return argument.formula.name
    return str(argument) if isinstance(argument, int) else None


def _copies_of_outputs(name: str, arguments: Arguments) -> Arguments:
    """Returns, for the reference, copies of the arguments that the kernel writes to."""
    if name in _TENSOR_WRITERS:
        return {_TENSOR_WRITERS[name]: arguments[_TENSOR_WRITERS[name]].clone()}
    if name == "advance":
        return {"lengths": Lengths(*map(Tensor.clone, arguments["lengths"]))}
    if name in _DELTA_NET_KERNELS:
        layout = arguments["layout"]
        slots = layout.recurrence.slots
        by_sequence = replace(layout.recurrence, slots=torch.arange(len(slots), device=slots.device))
        return {"cache": arguments["cache"].copy_of(slots), "layout": replace(layout, recurrence=by_sequence)}
    if name == "cache_entries":
        cache, layout = arguments["source"]
        entries = torch.cat([cache.keys[:-1][:_MAX_COMPARED_ENTRIES], cache.keys[-1:]])
        return {"source": Source(replace(cache, keys=entries, values=entries), layout)}
    if name not in _CACHE_WRITERS:
        return {}

    # A cache is too large to copy, so the reference gets a small one, with a slot for each row.
    cache = arguments["cache"]
    layout = arguments["layout"]
    num_rows = len(layout.write_slots)
    small = replace(
        cache,
        keys=cache.keys.new_empty(num_rows + 1, *cache.keys.shape[1:]),
        values=cache.values.new_empty(num_rows + 1, *cache.values.shape[1:]),
    )
    rows = torch.arange(num_rows, device=cache.keys.device)
    return {"cache": small, "layout": replace(layout, write_slots=rows.where(layout.write_slots >= 0, -1))}


def _effects(name: str, arguments: Arguments, result: Any) -> list[Tensor]:
    """Returns what a call has computed, without the parts that the interface leaves arbitrary."""
    if name == "linear" and arguments.get("residual") is not None:  # a large residual would hide a wrong product
        return [result - arguments["residual"]]
    if name == "edit_logits":
        return [arguments["logits"]]
    if name == "cache_entries":  # the made-up request has the first pages
        return [arguments["source"].cache.keys[:-1][:_MAX_COMPARED_ENTRIES]]
    if name == "select":  # rounding may swap the last of the chosen for the first of the rest
        return [(result >= 0).sum(1), result.float().mean(1)]
    if name == "append_tokens":  # the last slot and the last column belong to padding
        return [arguments["token_table"][:-1, :-1]]
    if name == "advance":
        return [table[:-1] for table in arguments["lengths"]]
    if name in _CACHE_WRITERS:
        write_slots = arguments["layout"].write_slots
        written = write_slots[write_slots >= 0]
        return [result, arguments["cache"].keys[written], arguments["cache"].values[written]]
    if isinstance(result, TokenScores):
        counts = arguments["counts"]
        is_wanted = torch.arange(result.tokens.shape[1], device=counts.device) < counts[:, None]
        return [result.tokens[is_wanted], result.logprobs[is_wanted], result.ranks[counts > 0]]
    if isinstance(result, Ragged):
        return [result.starts, result.sequence, result.offset, result.live]
    if name == "walk_tree":
        paths, depths = result
        return [paths[torch.arange(paths.shape[1], device=paths.device) <= depths[:, None]], depths]
    return [result] if isinstance(result, Tensor) else list(result)
