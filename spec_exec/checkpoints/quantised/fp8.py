"""Reads FP8 checkpoints, with a scale for each matrix, output or block, as DeepSeek, Qwen and Meta publish them."""

import math

from spec_exec.checkpoints.quantised.float_layouts import FP4_DTYPES, Fp8Layout, Mxfp4Layout
from spec_exec.checkpoints.quantised.layout import PER_CHANNEL, PER_TENSOR, Layout
from spec_exec.checkpoints.quantised.parts import Parts
from spec_exec.checkpoints.quantised.scheme import Scheme, is_layer_matrix, is_listed
from spec_exec.checkpoints.quantised.settings import Settings

_SKIP_KEYS = ("modules_to_not_convert", "ignored_layers")
FP8_KEYS = (
    *_SKIP_KEYS,
    "quant_method",
    "fmt",
    "scale_fmt",
    "expert_dtype",
    "weight_block_size",
    "activation_scheme",
    "activation_scale_ub",
    "kv_cache_scheme",
    "dequantize",  # a request to transformers, and no fact about the files
    "modules_to_convert",
)
_SCALE_NAMES = ("weight_scale_inv", "weight_scale", "scale")  # all of which multiply


class Fp8Scheme(Scheme):
    """The `fp8` and `fbgemm_fp8` methods. DeepSeek-V4 uses the first, but holds its routed experts in MXFP4."""

    quantises_activations = True

    def __init__(self, settings: Settings, *, has_fp4_experts: bool) -> None:
        """`has_fp4_experts` is what the model's config says, where older checkpoints have `expert_dtype`."""
        super().__init__(settings)
        settings.refuse_unknown(FP8_KEYS)
        settings.choice("fmt", ("e4m3", "float8_e4m3fn"), default="e4m3")
        self.block = settings.block("weight_block_size") if settings.get("weight_block_size") else None
        self.quantises_kv_cache = bool(settings.get("kv_cache_scheme"))
        expert_dtype = settings.choice("expert_dtype", ("fp8", "fp4"), default="fp4" if has_fp4_experts else "fp8")
        self._has_fp4_experts = expert_dtype == "fp4"
        self._skipped = settings.names(*_SKIP_KEYS)

    def layout(self, module: str) -> Layout:
        if self._has_fp4_experts and is_listed(module, ["experts"]):
            return Mxfp4Layout()
        return Fp8Layout(block=self.block or PER_TENSOR)

    def skips(self, module: str) -> bool:
        return not is_layer_matrix(module) or is_listed(module, self._skipped)

    def layout_in_file(self, module: str, parts: Parts) -> Layout:
        """Returns the layout that the parts show, since the settings say neither their names nor all their shapes."""
        usual_name = "weight_scale_inv" if self.block else "weight_scale"
        scales = next((name for name in _SCALE_NAMES if name in parts), usual_name)
        if parts.require("weight").dtype in FP4_DTYPES:
            return Mxfp4Layout(scales=scales)
        if self.block is not None:
            return Fp8Layout(block=self.block, scales=scales)
        has_one_scale = math.prod(parts.shape(scales)) == 1
        return Fp8Layout(block=PER_TENSOR if has_one_scale else PER_CHANNEL, scales=scales)
