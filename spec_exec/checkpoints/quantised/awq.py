"""Reads AWQ checkpoints in the GEMM layout, as AutoAWQ, GPTQModel and AutoRound write them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from spec_exec.arithmetic import ceil_div
from spec_exec.checkpoints.quantised.gptq import GPTQ_KEYS
from spec_exec.checkpoints.quantised.layout import ZERO_POINT_BITS, Layout, format_of
from spec_exec.checkpoints.quantised.parts import FLOATS, Parts
from spec_exec.checkpoints.quantised.scheme import HEADS, Scheme, is_layer_matrix, spellings
from spec_exec.checkpoints.quantised.settings import Settings
from spec_exec.checkpoints.quantised.unpacking import transpose_words, unpack_outputs
from spec_exec.kernels.formats import WeightFormat
from spec_exec.kernels.quantised import CodeType, QuantisedMatrix

# Libraries that write both formats record GPTQ's keys here too. `qzeros` is stored even without `zero_point`.
_AWQ_KEYS = (*GPTQ_KEYS, "w_bit", "q_group_size", "zero_point", "do_fuse", "fuse_max_seq_len", "modules_to_fuse")
_OUTPUTS_IN_A_WORD = (0, 2, 4, 6, 1, 3, 5, 7)  # from its lowest bits up


@dataclass(frozen=True)
class AwqLayout(Layout):
    """`scales * (code - zero point)` in 4 bits, stored with the inputs first.

    `qweight` is `[in, out / 8]`, `qzeros` is `[groups, out / 8]` and `scales` is `[groups, out]`.
    """

    group_size: int

    @property
    def part_names(self) -> tuple[str, ...]:
        return "qweight", "qzeros", "scales"

    @property
    def format(self) -> WeightFormat:
        return format_of(CodeType.UINT4, self.group_size, bits_per_group=16 + ZERO_POINT_BITS)

    def shape(self, parts: Parts) -> tuple[int, int]:
        num_inputs, num_words = parts.matrix_shape("qweight")
        return num_words * len(_OUTPUTS_IN_A_WORD), num_inputs

    def read(self, parts: Parts) -> QuantisedMatrix:
        num_inputs, num_words = parts.matrix_shape("qweight")
        num_groups = ceil_div(num_inputs, self.group_size)
        codes = _unpack(parts.read("qweight", [torch.int32]))
        return QuantisedMatrix(
            code_type=CodeType.UINT4,
            codes=codes,
            group_size=self.group_size,
            scales=parts.read_scales("scales", FLOATS, (num_groups, len(codes))).T.contiguous(),
            zero_points=_unpack(parts.read("qzeros", [torch.int32], (num_groups, num_words))),
        )


class AwqScheme(Scheme):
    """The `awq` method. Its scaling of activations is already folded into the weights and the norms."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        for key in ("version", "format", "checkpoint_format"):
            settings.choice(key, ("gemm",), default="gemm")
        if settings.get("backend") == "llm-awq":  # which has a layout of its own
            raise settings.bad_value("backend")
        settings.choice(settings.spelling("bits", "w_bit"), (4,))
        settings.choice("pack_dtype", ("int32",), default="int32")
        settings.refuse_if_set("rotation", "adapter", "dynamic")
        settings.refuse_unknown(_AWQ_KEYS)

        self._layout = AwqLayout(settings.group_size(settings.spelling("group_size", "q_group_size")))
        self._quantises_head = settings.flag("lm_head", default=False)
        self._skipped = settings.names("modules_to_not_convert")

    def layout(self, module: str) -> Layout:
        return self._layout

    def skips(self, module: str) -> bool:
        if module in HEADS:
            return not self._quantises_head
        return not is_layer_matrix(module) or any(text in spellings(module)[0] for text in self._skipped)


def _unpack(words: Tensor) -> Tensor:
    return unpack_outputs(transpose_words(words), bits=4, order=_OUTPUTS_IN_A_WORD)
