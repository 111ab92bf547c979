"""The keys under which a config.json may spell each setting of a block drafter (DSpark or DFlash)."""

from spec_exec.checkpoints.drafters.config import DrafterConfig

SECTIONS = ("dspark_config", "dflash_config")  # the objects within config.json that may hold the settings


def spellings(key: str) -> list[str]:
    """Returns every key that may hold the setting `key`, in the order in which TensorRT-LLM looks for them."""
    nested = [f"{section}.{key}" for section in SECTIONS]
    prefixed = "dspark_noise_token_id" if key == "mask_token_id" else f"dspark_{key}"
    return [*nested, prefixed, key]


def declared_anchor_first(config: DrafterConfig) -> bool | None:
    """Returns whether the anchor's own row of the block yields the first draft, or None if the config does not say."""
    stated = {key: config.get(key, bool) for key in spellings("sample_from_anchor")}
    anchor_drafts_nothing = config.get("dspark_bonus_anchor", bool)
    if anchor_drafts_nothing is not None:
        stated["dspark_bonus_anchor"] = not anchor_drafts_nothing
    return config.agreed(stated)
