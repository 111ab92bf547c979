"""Reads checkpoints in the compressed-tensors format, which LLM Compressor writes."""

from spec_exec.checkpoints.quantised.compressed_integers import CompressedIntegerLayout
from spec_exec.checkpoints.quantised.float_layouts import (
    MX_GROUP_SIZE,
    NVFP4_GROUP_SIZE,
    Fp8Layout,
    Mxfp4Layout,
    Mxfp8Layout,
    Nvfp4Layout,
)
from spec_exec.checkpoints.quantised.layout import PER_CHANNEL, PER_TENSOR, Block, Layout
from spec_exec.checkpoints.quantised.parts import Parts
from spec_exec.checkpoints.quantised.scheme import HEADS, Scheme, is_embedding, is_layer_matrix, spellings
from spec_exec.checkpoints.quantised.settings import Settings
from spec_exec.kernels.quantised import MIN_GROUP_SIZE

_KEYS = (
    "quant_method",
    "version",
    "format",
    "config_groups",
    "ignore",
    "kv_cache_scheme",
    "sparsity_config",
    "quantization_status",
    "global_compression_ratio",
    "run_compressed",
)
_GROUP_KEYS = ("targets", "format", "weights", "input_activations", "output_activations")
_WEIGHT_KEYS = (
    "type",
    "num_bits",
    "symmetric",
    "strategy",
    "group_size",
    "block_structure",
    "actorder",
    "scale_dtype",
    "zp_dtype",
    "observer",
    "observer_kwargs",
)
_FORMATS = (
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
    "mixed-precision",
)
_REGEX_MARK = "re:"


class CompressedTensorsScheme(Scheme):
    """The `compressed-tensors` method. Each config group gives a layout to its targets, except those in `ignore`.

    A target is a module's name, a regular expression after `re:`, or a class. They take precedence in that order.
    """

    def __init__(self, settings: Settings, *, scale_bits: int) -> None:
        super().__init__(settings)
        settings.refuse_if_set("transform_config", "moe_sparsity_config")
        if settings.section("sparsity_config").get("format") not in (None, "dense"):  # dense zeros are just weights
            raise settings.bad_value("sparsity_config")
        groups = settings.sections("config_groups").values()
        self.quantises_kv_cache = bool(settings.get("kv_cache_scheme"))
        self.quantises_activations = any(
            group.get("input_activations") or group.get("output_activations") for group in groups
        )
        if not groups and not self.quantises_kv_cache:
            raise settings.refusal("without config_groups")
        settings.refuse_unknown(_KEYS)

        self._layouts: dict[str, Layout] = {}  # by target
        for group in groups:
            group.refuse_unknown(_GROUP_KEYS)
            if group.get("weights"):
                file_format = (group if group.get("format") else settings).choice("format", _FORMATS)
                layout = _read_layout(group.section("weights"), file_format, scale_bits)
                self._layouts.update(dict.fromkeys(group.names("targets"), layout))
        self._ignored = settings.names("ignore")

        patterns = [target for target in (*self._layouts, *self._ignored) if target.startswith(_REGEX_MARK)]
        self._regexes = {target: settings.regex(target.removeprefix(_REGEX_MARK)) for target in sorted(patterns)}

    def layout(self, module: str) -> Layout | None:
        targets = [*self._targets_naming(module), _class_of(module)]
        return next((self._layouts[target] for target in targets if target in self._layouts), None)

    def skips(self, module: str) -> bool:
        naming = self._targets_naming(module)
        if any(target in self._ignored for target in (*naming, _class_of(module))):
            return True
        is_router = not (is_layer_matrix(module) or is_embedding(module) or module in HEADS)
        return is_router and not any(target in self._layouts for target in naming)

    def layout_in_file(self, module: str, parts: Parts) -> Layout | None:
        """Returns the only layout there is, if so. A target may be a class, or a name, that the files do not show."""
        layouts = set(self._layouts.values())
        return layouts.pop() if len(layouts) == 1 else self.layout(module)

    def _targets_naming(self, module: str) -> list[str]:
        """Returns the module's names, and then the regular expressions that match it."""
        names = spellings(module)
        matching = [target for target, regex in self._regexes.items() if any(regex.match(name) for name in names)]
        return [*names, *matching]


def _class_of(module: str) -> str:
    return "Embedding" if is_embedding(module) else "Linear"


def _read_layout(weights: Settings, file_format: str, scale_bits: int) -> Layout:
    """Returns the layout that a group's `weights` describe."""
    weights.refuse_if_set("dynamic")
    weights.refuse_unknown(_WEIGHT_KEYS)
    bits = weights.choice("num_bits", (4, 8), default=8)
    block = _read_block(weights)
    if weights.choice("type", ("int", "float"), default="int") == "int":
        return CompressedIntegerLayout(
            bits=bits,
            block=block,
            is_symmetric=weights.flag("symmetric", default=True),
            has_act_order=weights.get("actorder") in (True, "group", "dynamic") and block != PER_CHANNEL,
            scale_bits=scale_bits,
        )

    weights.choice("symmetric", (True,), default=True)
    if bits == 8:
        has_exponents = file_format == "mxfp8-quantized" or weights.get("scale_dtype") == "torch.uint8"
        return Mxfp8Layout() if has_exponents else Fp8Layout(block=block)
    if weights.choice("group_size", (NVFP4_GROUP_SIZE, MX_GROUP_SIZE)) == MX_GROUP_SIZE:
        return Mxfp4Layout(codes="weight_packed")
    return Nvfp4Layout(codes="weight_packed", global_scale="weight_global_scale", global_scale_divides=True)


def _read_block(weights: Settings) -> Block:
    implied = "group" if weights.get("group_size") else "tensor"
    strategy = weights.choice("strategy", ("tensor", "channel", "group", "tensor_group", "block"), default=implied)
    if strategy == "tensor":
        return PER_TENSOR
    if strategy == "channel":
        return PER_CHANNEL
    if strategy == "block":
        block = weights.block("block_structure")
        if block[1] % MIN_GROUP_SIZE:
            raise weights.bad_value("block_structure", f"A block's width must be a multiple of {MIN_GROUP_SIZE}.")
        return block
    if strategy == "tensor_group":  # which adds a global scale, as only NVFP4 has
        weights.choice("type", ("float",))
        weights.choice("num_bits", (4,))
    return 1, weights.group_size("group_size")
