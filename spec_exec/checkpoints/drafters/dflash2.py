"""Reads the sizes of what DFlash2 adds to DFlash. modes/common/dflash2.py explains both parts, and runs them."""

from dataclasses import dataclass

from spec_exec.checkpoints.decoder_spec import DecoderSpec
from spec_exec.checkpoints.drafters.block_keys import find_setting, projector_type, spellings
from spec_exec.checkpoints.drafters.config import DrafterConfig
from spec_exec.checkpoints.layer_spec import MatrixSpec

ARCHITECTURE = "DFlash2DraftModel"
SELECTOR_NAME = "candidate_selector"


@dataclass(frozen=True)
class ConvolutionSpec:
    """The convolutions along the block, which surround each layer's attention and its MLP."""

    conv_kernel_size: int  # how many block positions each output reads, its own included
    conv_group_size: int  # how many features share one dynamic coefficient

    def num_coefficients(self, hidden_size: int) -> int:
        """Returns how many dynamic coefficients a row has in one convolution."""
        return self.conv_kernel_size * (hidden_size // self.conv_group_size)

    def matrices(self, decoder: DecoderSpec) -> list[MatrixSpec]:
        """Returns the projections to the coefficients. Each serves two convolutions."""
        num_weights = decoder.hidden_size * 2 * self.num_coefficients(decoder.hidden_size)
        return [
            MatrixSpec(f"layers.{index}.{module}.kernel_projection", num_weights)
            for index in range(decoder.num_layers)
            for module in ("attention_conv", "mlp_conv")
        ]


@dataclass(frozen=True)
class SelectorSpec:
    """The candidate selector, which scores each draft's best tokens again by the draft before."""

    selector_rank: int
    selector_top_k: int  # how many candidates each draft has

    def matrices(self, decoder: DecoderSpec) -> list[MatrixSpec]:
        """Returns the two codebooks, and the projection of the backbone's state."""
        rows_by_name = {
            "predecessor_codebook": decoder.vocab_size,
            "successor_codebook": decoder.vocab_size,
            "hidden_projection": decoder.hidden_size,
        }
        return [
            MatrixSpec(f"{SELECTOR_NAME}.{name}", rows * self.selector_rank, may_be_rounded=False)
            for name, rows in rows_by_name.items()
        ]


def read_convolution(config: DrafterConfig, decoder: DecoderSpec) -> ConvolutionSpec | None:
    """Returns the drafter's convolutions, or None if it has none."""
    sizes = _read_sizes(config, "conv_kernel_size", "conv_group_size")
    if sizes is None:
        return None
    spec = ConvolutionSpec(**sizes)
    if decoder.hidden_size % spec.conv_group_size != 0:
        raise config.refusal(
            f"conv_group_size is {spec.conv_group_size}, but must divide hidden_size ({decoder.hidden_size})."
        )
    return spec


def read_selector(config: DrafterConfig, decoder: DecoderSpec) -> SelectorSpec | None:
    """Returns the drafter's candidate selector, or None if it has none."""
    sizes = _read_sizes(config, "selector_rank", "selector_top_k")
    if sizes is None:
        return None
    spec = SelectorSpec(**sizes)
    vocab_size = decoder.vocab_size
    if spec.selector_top_k > vocab_size:
        raise config.refusal(f"selector_top_k is {spec.selector_top_k}, but vocab_size is only {vocab_size}.")
    if config.draft_vocab_size(decoder) != vocab_size:
        raise config.refusal(f"a candidate selector needs the whole vocabulary, a draft_vocab_size of {vocab_size}.")
    return spec


def _read_sizes(config: DrafterConfig, *keys: str) -> dict[str, int] | None:
    """Returns the sizes of one part, by key. A drafter that does not call itself DFlash2 may lack the whole part."""
    sizes = {key: find_setting(config, spellings(key), int, default=0) for key in keys}
    is_required = (
        ARCHITECTURE in config.architectures
        or config.raw.get("speculators_model_type") == "dflash2"
        or projector_type(config) == "dflash2"
    )
    if not is_required and not any(sizes.values()):
        return None
    for key, size in sizes.items():
        if size < 1:
            raise config.refusal(f"{key} is missing, or not positive. Add the trained one.")
    return sizes
