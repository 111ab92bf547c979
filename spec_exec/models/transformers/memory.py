"""Estimates the memory that a transformers target needs, and turns a `device_map` into the places for its weights."""

from collections.abc import Mapping
from typing import Any

import torch

from spec_exec import host
from spec_exec.errors import ConfigError

DeviceMap = str | Mapping[str, int | str]
"""The name of a way to place the layers automatically, such as `auto`, or a place for each module."""

Place = int | str
"""Where weights may go, as accelerate names it: a GPU's index, `cpu` or `disk`."""

_USABLE_FRACTION = 0.9  # of each device, for weights that are placed automatically; the rest is for caches and passes


def cached_features(config: Any) -> int:
    """Returns how many numbers the model's cache holds for one token, if every layer keeps every token."""
    stated = config.to_dict()  # a config may refuse to give an attribute that differs between layers
    kv_lora_rank = stated.get("kv_lora_rank")
    if kv_lora_rank:  # MLA caches a latent and a rotary key, and sparse attention adds its indexer's key
        index_head_dim = stated.get("index_head_dim") or 0
        per_layer = kv_lora_rank + stated["qk_rope_head_dim"] + index_head_dim
    else:
        num_heads = stated.get("num_attention_heads") or 1
        num_kv_heads = stated.get("num_key_value_heads") or num_heads
        head_dim = stated.get("head_dim") or config.hidden_size // num_heads
        per_layer = 2 * num_kv_heads * head_dim  # keys and values
    return int(per_layer * config.num_hidden_layers)


def reachable_bytes(device_map: DeviceMap, disk_bytes: int) -> int:
    """Returns the free memory of all the places that `device_map` may use. The disk counts as `disk_bytes`."""
    free = _free_bytes()
    if isinstance(device_map, str):
        return sum(free.values())

    free["disk"] = disk_bytes
    places = {_as_place(device) for device in device_map.values()}
    unknown = [str(place) for place in places if place not in free]
    if unknown:
        choices = ", ".join(str(place) for place in free)
        raise ConfigError(f"device_map: there is no device {min(unknown)}. Choose from {choices}.")
    return sum(free[place] for place in places)


def placement(device_map: DeviceMap | None, device: torch.device, reserved_bytes: int) -> dict[str, Any]:
    """Returns the options of `from_pretrained` that place the weights.

    `device` is the executor's own. Without a map, all go there. An automatic map leaves `reserved_bytes` free there.
    """
    own_place = _as_place(str(device))
    if isinstance(device_map, str):
        max_memory = {}
        for place, free in _free_bytes().items():
            limit = int(free * _USABLE_FRACTION)
            if place == own_place:
                limit -= reserved_bytes
            max_memory[place] = max(0, limit)
        return {"device_map": device_map, "max_memory": max_memory}
    if device_map:
        return {"device_map": device_map}
    if own_place == "cpu":
        return {"device_map": None}
    return {"device_map": {"": own_place}}  # the empty name is the whole model


def _free_bytes() -> dict[Place, int]:
    """Returns the free memory of each GPU and of the host."""
    free: dict[Place, int] = {}
    for index in range(torch.cuda.device_count()):
        free[index] = torch.cuda.mem_get_info(index)[0]
    free["cpu"] = host.available_memory()
    return free


def _as_place(device: int | str) -> Place:
    """Returns `cuda` or `cuda:N` as the GPU's index, and any other device as it is."""
    kind, _, index = str(device).partition(":")
    index = index or "0"
    if kind == "cuda" and index.isdigit():
        return int(index)
    return device
