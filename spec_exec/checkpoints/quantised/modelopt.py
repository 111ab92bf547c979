"""Reads the FP8, NVFP4 and mixed checkpoints of NVIDIA's ModelOpt."""

from spec_exec.checkpoints.quantised.float_layouts import (
    MX_GROUP_SIZE,
    NVFP4_GROUP_SIZE,
    Fp8Layout,
    Mxfp8Layout,
    Nvfp4Layout,
)
from spec_exec.checkpoints.quantised.layout import PER_CHANNEL, PER_TENSOR, Layout
from spec_exec.checkpoints.quantised.parts import Parts
from spec_exec.checkpoints.quantised.scheme import HEADS, Scheme, is_layer_matrix, is_listed, spellings
from spec_exec.checkpoints.quantised.settings import Settings

_LAYER_KEYS = ("quant_algo", "group_size")
_SKIP_KEYS = ("exclude_modules", "ignore")  # as hf_quant_config.json and config.json spell it
_KV_KEYS = ("kv_cache_quant_algo", "kv_cache_scheme", "kv_cache_quantized_layers")
MODELOPT_KEYS = (
    *_LAYER_KEYS,
    *_SKIP_KEYS,
    *_KV_KEYS,
    "quantized_layers",
    "quant_method",
    "producer",
    "kv_cache_schema_version",
    "kv_cache_deployment_supported",
    "config_groups",  # these two repeat what `quant_algo` and `quantized_layers` say
    "moe_quant_algo",
)
_MIXED = "MIXED_PRECISION"
_FP8_BLOCK_SIZE = 128
_NVFP4 = Nvfp4Layout(global_scale="weight_scale_2", global_scale_divides=False)
# Each algorithm's layout, and the only `group_size` that it may have.
_ALGORITHMS: dict[str, tuple[Layout, int | None]] = {
    "FP8": (Fp8Layout(block=PER_TENSOR), None),
    "FP8_PER_CHANNEL_PER_TOKEN": (Fp8Layout(block=PER_CHANNEL), None),
    "FP8_PB_WO": (Fp8Layout(block=(_FP8_BLOCK_SIZE, _FP8_BLOCK_SIZE)), _FP8_BLOCK_SIZE),
    "MXFP8": (Mxfp8Layout(), MX_GROUP_SIZE),
    "NVFP4": (_NVFP4, NVFP4_GROUP_SIZE),
    "W4A16_NVFP4": (_NVFP4, NVFP4_GROUP_SIZE),
}
_WEIGHT_ONLY = ("FP8_PB_WO", "W4A16_NVFP4")


class ModelOptScheme(Scheme):
    """One `quant_algo` for all modules but the excluded, or, with `MIXED_PRECISION`, one for each that is listed.

    `base` is the scheme of a model that was quantised already, as DeepSeek-V4 was. It holds for unlisted modules.
    """

    def __init__(self, settings: Settings, base: Scheme | None = None) -> None:
        super().__init__(settings)
        self.quantises_kv_cache = any(settings.get(key) for key in _KV_KEYS)
        self._base = base
        self._excluded = settings.names(*_SKIP_KEYS)
        self._default: Layout | None = None
        self._listed: dict[str, Layout] = {}  # by module; one entry may stand for all of a layer's experts

        if settings.get("quant_algo") == _MIXED:
            layers = settings.sections("quantized_layers")
            if not layers:
                raise settings.refusal("without quantized_layers")
            for module, layer in layers.items():
                self._listed[module] = self._read_layout(layer)
                layer.refuse_unknown(_LAYER_KEYS)
        elif settings.get("quant_algo") or not self.quantises_kv_cache:
            self._default = self._read_layout(settings)
        settings.refuse_unknown(MODELOPT_KEYS)

    def layout(self, module: str) -> Layout | None:
        if self._base is not None and self._is_left_to_base(module):
            return self._base.layout(module)
        return self._listed_layout(module) or self._default

    def skips(self, module: str) -> bool:
        if self._base is not None and self._is_left_to_base(module):
            return self._base.skips(module)
        if self._listed_layout(module) is not None:
            return False
        return is_listed(module, self._excluded) or not (is_layer_matrix(module) or module in HEADS)

    def layout_in_file(self, module: str, parts: Parts) -> Layout | None:
        if self._base is not None and self._is_left_to_base(module):
            return self._base.layout_in_file(module, parts)
        return self.layout(module)

    def _is_left_to_base(self, module: str) -> bool:
        if self._default is None:
            return self._listed_layout(module) is None
        return is_listed(module, self._excluded)

    def _listed_layout(self, module: str) -> Layout | None:
        """Returns the layout of the nearest entry in `quantized_layers`: the module's own, or a parent's."""
        for name in spellings(module):
            while name:
                if name in self._listed:
                    return self._listed[name]
                name = name.rpartition(".")[0]
        return None

    def _read_layout(self, settings: Settings) -> Layout:
        algorithm = settings.choice("quant_algo", list(_ALGORITHMS))
        layout, group_size = _ALGORITHMS[algorithm]
        if group_size is not None:
            settings.choice("group_size", (group_size,), default=group_size)
        settings.refuse_if_set("pre_quant_scale", "has_zero_point")
        if algorithm not in _WEIGHT_ONLY:
            self.quantises_activations = True
        return layout
