"""Reads GPTQ checkpoints, as GPTQModel, AutoGPTQ and AutoRound write them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from spec_exec.arithmetic import ceil_div
from spec_exec.checkpoints.quantised.layout import INTEGER_TYPES, ZERO_POINT_BITS, Layout, format_of, integer_matrix
from spec_exec.checkpoints.quantised.parts import FLOATS, Parts
from spec_exec.checkpoints.quantised.scheme import HEADS, Scheme, is_layer_matrix, is_listed, spellings
from spec_exec.checkpoints.quantised.settings import Settings
from spec_exec.checkpoints.quantised.unpacking import WORD_BITS, transpose_words, unpack_inputs, unpack_outputs
from spec_exec.checkpoints.stored import StoredTensor
from spec_exec.kernels.formats import WeightFormat
from spec_exec.kernels.quantised import QuantisedMatrix

_LAYOUT_KEYS = "bits group_size sym desc_act checkpoint_format format pack_dtype"
_MODULE_KEYS = "lm_head dynamic modules_in_block_to_quantize modules_to_not_convert"
# These record how the codes were chosen, by what, and which kernel should run them.
_RECORD_KEYS = """
    quant_method method meta provider version autoround_version model_name_or_path model_file_base_name
    damp_percent damp_auto_increment static_groups true_sequential act_group_aware hyb_act mse v2 v2_alpha
    dataset tokenizer batch_size pad_token_id model_seqlen max_input_length cache_block_outputs
    block_name_to_quantize module_name_preceding_first_block to_quant_block_names
    iters lr minmax_lr nsamples seqlen amp data_type scale_dtype gradient_accumulate_steps low_gpu_mem_usage
    enable_quanted_input enable_minmax_tuning enable_norm_bias_tuning
    backend use_cuda_fp16 use_exllama disable_exllama exllama_config pack_impl
"""
GPTQ_KEYS = f"{_LAYOUT_KEYS} {_MODULE_KEYS} {_RECORD_KEYS}".split()
_ONE_IN_EACH_CODE = {4: 0x11111111, 8: 0x01010101}  # by bits


@dataclass(frozen=True, kw_only=True)
class GptqLayout(Layout):
    """`scales * (code - zero point)`, stored with the inputs first.

    `qweight` is `[in / codes per word, out]`, `qzeros` is `[groups, out / codes per word]` and `scales` is
    `[groups, out]`. `g_idx` gives each input's group.
    """

    bits: int
    group_size: int
    is_symmetric: bool
    is_version_1: bool  # which stores each zero point less one
    has_act_order: bool  # so that the groups are scattered

    @property
    def part_names(self) -> tuple[str, ...]:
        return "qweight", "qzeros", "scales", "g_idx"

    @property
    def format(self) -> WeightFormat:
        bits_per_group = 16 if self.is_symmetric else 16 + ZERO_POINT_BITS
        return format_of(INTEGER_TYPES[self.bits], self.group_size, bits_per_group)

    def shape(self, parts: Parts) -> tuple[int, int]:
        num_words, num_outputs = parts.matrix_shape("qweight")
        return num_outputs, num_words * WORD_BITS // self.bits

    def read(self, parts: Parts) -> QuantisedMatrix:
        num_outputs, num_inputs = self.shape(parts)
        num_groups = ceil_div(num_inputs, self.group_size)
        if self.has_act_order:
            parts.require("g_idx")
        return integer_matrix(
            parts,
            bits=self.bits,
            codes=unpack_inputs(transpose_words(parts.read("qweight", [torch.int32])), self.bits),
            group_size=self.group_size,
            scales=parts.read_scales("scales", FLOATS, (num_groups, num_outputs)).T.contiguous(),
            zero_points=self._read_zero_points(parts, num_groups, num_outputs),
            g_idx="g_idx",
        )

    def _read_zero_points(self, parts: Parts, num_groups: int, num_outputs: int) -> Tensor | None:
        """Returns `[out, groups]` zero points, or None if a symmetric matrix has the middle code for them all."""
        words = parts.read("qzeros", [torch.int32], (num_groups, ceil_div(num_outputs * self.bits, WORD_BITS)))
        if self.is_version_1:
            words = words + _ONE_IN_EACH_CODE[self.bits]  # by the word, which repays what a zero point of 0 borrowed
        zero_points = unpack_outputs(transpose_words(words), self.bits)[:num_outputs]
        if not self.is_symmetric:
            return zero_points

        middle = 1 << (self.bits - 1)
        if (zero_points == middle).all():
            return None
        other_version = "gptq_v2" if self.is_version_1 else "gptq"
        if (zero_points == (middle + 1 if self.is_version_1 else middle - 1)).all():
            raise parts.error("qzeros", f"as the checkpoint_format {other_version} does, but names the other one")
        return zero_points


class GptqScheme(Scheme):
    """The `gptq` method. Its `dynamic` maps patterns to other settings, or, after `-:`, leaves modules in floats."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._default = _read_layout(settings)
        self._quantises_head = settings.flag("lm_head", default=False)
        self._skipped = settings.names("modules_to_not_convert")

        self._exclusions = []
        self._overrides = []  # of which the first that matches counts
        for pattern, changes in settings.sections("dynamic").items():
            if pattern.startswith("-:"):
                self._exclusions.append(settings.regex(pattern.removeprefix("-:")))
            else:
                layout = _read_layout(settings.with_values({**settings.values, **changes.values}))
                self._overrides.append((settings.regex(pattern.removeprefix("+:")), layout))

    def layout(self, module: str) -> Layout:
        for pattern, layout in self._overrides:
            if any(pattern.match(name) for name in spellings(module)):
                return layout
        return self._default

    def skips(self, module: str) -> bool:
        if any(pattern.match(name) for pattern in self._exclusions for name in spellings(module)):
            return True
        if module in HEADS:
            return not self._quantises_head
        return not is_layer_matrix(module) or is_listed(module, self._skipped)

    def _gather_module(self, parts: Parts) -> Mapping[str, StoredTensor]:
        """Marks a bias of zeros as filler, since AutoGPTQ saves one even for a layer that has no bias."""
        tensors = dict(super()._gather_module(parts))
        if "qweight" in parts and "bias" in parts and not parts.read("bias", FLOATS).any():
            tensors["bias"] = replace(tensors["bias"], is_filler=True)
        return tensors


def _read_layout(settings: Settings) -> GptqLayout:
    settings.refuse_if_set("is_marlin_format", "rotation", "adapter")
    version = settings.choice(settings.spelling("checkpoint_format", "format"), ("gptq", "gptq_v2"), default="gptq")
    settings.choice("pack_dtype", ("int32",), default="int32")
    settings.choice("data_type", ("int",), default="int")
    layout = GptqLayout(
        bits=settings.choice("bits", (4, 8)),
        group_size=settings.group_size("group_size"),
        is_symmetric=settings.flag("sym", default=True),
        is_version_1=version == "gptq",
        has_act_order=settings.flag("desc_act", default=False),
    )
    settings.refuse_unknown(GPTQ_KEYS)
    return layout
