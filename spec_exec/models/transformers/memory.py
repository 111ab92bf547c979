"""What a transformers target needs of memory, and where it may take it."""

from collections.abc import Mapping
from typing import Any

import torch

from spec_exec import host
from spec_exec.errors import ConfigError

DeviceMap = str | Mapping[str, int | str]

_USABLE_SHARE = 0.9  # of each device, for weights that are placed automatically; the rest is for caches and passes


def cached_features(config: Any) -> int:
    """For one token, if every layer keeps it."""
    stated = config.to_dict()  # a config may refuse to give an attribute that differs between layers
    heads = stated.get("num_attention_heads") or 1
    if rank := stated.get("kv_lora_rank"):
        features = rank + stated["qk_rope_head_dim"] + (stated.get("index_head_dim") or 0)
    else:
        features = (
            2 * (stated.get("num_key_value_heads") or heads) * (stated.get("head_dim") or config.hidden_size // heads)
        )
    return int(features * config.num_hidden_layers)


def reachable_bytes(device_map: DeviceMap, disk_bytes: int) -> int:
    free = _free_bytes()
    if isinstance(device_map, str):
        return sum(free.values())
    free["disk"] = disk_bytes
    places = set(map(_place, device_map.values()))
    if unknown := [str(place) for place in places if place not in free]:
        raise ConfigError(f"device_map: there is no device {min(unknown)}. Choose from {', '.join(map(str, free))}.")
    return sum(free[place] for place in places)


def placement(device_map: DeviceMap | None, device: torch.device, reserved_bytes: int) -> dict[str, Any]:
    """Options for `from_pretrained`, which leave `reserved_bytes` on the executor's own device."""
    own = _place(str(device))
    if not isinstance(device_map, str):
        return {"device_map": device_map or (None if own == "cpu" else {"": own})}
    limits = {
        place: int(free * _USABLE_SHARE) - reserved_bytes * (place == own) for place, free in _free_bytes().items()
    }
    return {"device_map": device_map, "max_memory": {place: max(0, limit) for place, limit in limits.items()}}


def _free_bytes() -> dict[int | str, int]:
    free: dict[int | str, int] = {
        index: torch.cuda.mem_get_info(index)[0] for index in range(torch.cuda.device_count())
    }
    return free | {"cpu": host.available_memory()}


def _place(given: int | str) -> int | str:
    """A GPU goes by its index."""
    kind, _, index = str(given).partition(":")
    return int(index or 0) if kind == "cuda" and (index or "0").isdigit() else given
