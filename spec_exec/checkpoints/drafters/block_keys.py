"""The many spellings of a block drafter's settings."""

from spec_exec.checkpoints.drafters.config import DrafterConfig

SECTIONS = ("dspark_config", "dflash_config")


def spellings(key: str) -> list[str]:
    """In the order in which TensorRT-LLM looks for them."""
    prefixed = "dspark_noise_token_id" if key == "mask_token_id" else f"dspark_{key}"
    return [*(f"{section}.{key}" for section in SECTIONS), prefixed, key]


def declared_anchor_first(config: DrafterConfig) -> bool | None:
    """Whether the anchor's slot drafts, if the config says."""
    claims = {key: config.get(key, bool) for key in spellings("sample_from_anchor")}
    fills_in = config.get("dspark_bonus_anchor", bool)
    return config.agreed(claims | {"dspark_bonus_anchor": None if fills_in is None else not fills_in})
