"""`Scheme`: which modules of a checkpoint are quantised, and in what layout. It gathers their parts into matrices."""

import re
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cache, partial

from spec_exec.checkpoints.quantised.layout import Layout
from spec_exec.checkpoints.quantised.parts import FLOATS, Parts
from spec_exec.checkpoints.quantised.settings import Settings
from spec_exec.checkpoints.stored import StoredTensor
from spec_exec.kernels.formats import UNQUANTISED, WeightFormat

HEADS = ("lm_head", "head")
_EMBEDDINGS = ("embed_tokens", "embed")
_ROUTERS = ("gate", "router", "shared_expert_gate")
_NOTHING = "(?!)"  # a regular expression that never matches

# A module with any of these parts is quantised, whatever its `weight` is.
_QUANTISED_PARTS = ("qweight", "qzeros", "weight_packed", "weight_scale", "weight_scale_inv")

# The numbers with which another engine would round activations, keys and values. They do not affect the weights.
_ACTIVATION_KEY = re.compile(
    r"\.((input|output|activation|q|k|v|kv|prob)_(scale|global_scale|zero_point)|\w+_quantizer\._amax)$"
)
# Factors that a layer's input would have to be multiplied or divided by: ModelOpt's, and AWQ's.
_INPUT_FACTOR_KEY = re.compile(r"pre_quant_scale$|\.(act|act_fn|activation_fn|gelu_impl)\.scales$")
# The scales of a layer's experts, if those are stacked in one tensor. Families differ in which way round they lie.
_STACKED_SCALE_KEY = re.compile(r"\.experts\.\w+_proj_(weight_)?scale(_inv|_2)?$")


class Scheme(ABC):
    """A checkpoint's way of quantising. Making one checks all of its settings, and needs no weights.

    The settings say which modules are quantised, but not always which are not. So they predict sizes before the
    download, and the files decide afterwards: a module whose weight is stored as floats is read as floats.
    """

    quantises_activations = False
    quantises_kv_cache = False

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    @abstractmethod
    def layout(self, module: str) -> Layout | None:
        """Returns the layout that a module has if it is quantised, or None if the settings give it none."""

    @abstractmethod
    def skips(self, module: str) -> bool:
        """Returns whether the settings, or the habits of the format's library, leave a module in floats."""

    def layout_in_file(self, module: str, parts: Parts) -> Layout | None:
        """Returns the layout of a module that the files hold quantised."""
        return self.layout(module)

    def stored_format(self, module: str) -> WeightFormat:
        layout = None if self.skips(module) else self.layout(module)
        return UNQUANTISED if layout is None else layout.format

    def check_keys(self, keys: Iterable[str]) -> None:
        """Refuses a layout that only the tensors' names show, and that nothing here reads."""
        for key in keys:
            if _INPUT_FACTOR_KEY.search(key):
                raise self.settings.refusal(f"with factors for a layer's inputs ({key.removeprefix('model.')})")
            if _STACKED_SCALE_KEY.search(key):
                raise self.settings.refusal(f"with a layer's experts in one tensor ({key.removeprefix('model.')})")

    def gather(self, stored: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
        """Returns the files' tensors with each quantised matrix as one `x.weight`, and without activations' scales."""
        self.check_keys(stored)
        parts_by_prefix: dict[str, dict[str, StoredTensor]] = defaultdict(dict)
        for key, tensor in stored.items():
            if not _ACTIVATION_KEY.search(key):
                module, dot, part = key.rpartition(".")
                parts_by_prefix[module + dot][part] = tensor

        gathered = {}
        for prefix, tensors in parts_by_prefix.items():
            parts = Parts(self.settings.checkpoint_name, prefix, tensors)
            for part, tensor in self._gather_module(parts).items():
                gathered[prefix + part] = tensor
        return gathered

    def _gather_module(self, parts: Parts) -> Mapping[str, StoredTensor]:
        """Returns one module's tensors, of which a quantised one has only its `weight` and its biases."""
        evidence = _find_quantised_part(parts)
        if evidence is None:
            return parts.tensors
        layout = self.layout_in_file(parts.prefix.removeprefix("model.").removesuffix("."), parts)
        if layout is None:
            raise parts.error(evidence, "for a quantised matrix, but its settings do not quantise that module")

        weight = StoredTensor(
            layout.shape(parts), partial(layout.read, parts), read_shard=partial(layout.read_shard, parts)
        )
        others = {part: tensor for part, tensor in parts.tensors.items() if part not in layout.part_names}
        for part in others:
            if not part.endswith("bias"):
                raise parts.error(part, f"beside a quantised matrix, but {self.settings.format_name} has no such part")
        return {"weight": weight, **others}


def _find_quantised_part(parts: Parts) -> str | None:
    """Returns a part that shows a module to be a quantised matrix, or None if it is not one."""
    weight = parts.tensors.get("weight")
    if weight is not None and len(weight.shape) == 2 and weight.dtype not in FLOATS:
        return "weight"
    return next((part for part in _QUANTISED_PARTS if part in parts), None)


def spellings(module: str) -> tuple[str, ...]:
    """Returns the names by which settings may know a module, which is given without `model.`. The usual one is first.

    In a multimodal model the name has `language_model` too, either before `model` or after it.
    """
    if module in HEADS:
        return module, f"language_model.{module}"
    return f"model.{module}", module, f"language_model.model.{module}", f"model.language_model.{module}"


def is_embedding(module: str) -> bool:
    return module.rpartition(".")[2] in _EMBEDDINGS


def is_layer_matrix(module: str) -> bool:
    """Returns whether a module is of the kind that libraries quantise unasked: no embedding, head or router."""
    return module.rpartition(".")[2] not in (*_EMBEDDINGS, *HEADS, *_ROUTERS)


def is_listed(module: str, patterns: Iterable[str]) -> bool:
    """Returns whether any pattern, which may have wildcards, names a run of whole words of the module's name."""
    any_pattern = _compile_patterns(tuple(patterns))
    return any(any_pattern.search(f".{name}.") for name in spellings(module))


@cache
def _compile_patterns(patterns: tuple[str, ...]) -> re.Pattern[str]:
    """Returns one expression for all the patterns, since a model may have hundreds, and thousands of modules."""
    runs = [re.escape(f".{pattern.strip('.')}.").replace(r"\*", ".*") for pattern in patterns]
    return re.compile("|".join(runs) or _NOTHING)
