"""Tiny models with sparse attention, and their own drafters, under the published tensor names."""

from foreign_models import add_v4_dspark, add_v4_mtp, build, extend, layers_of, split_experts, write_target
from random_drafters import HIDDEN, noise

YARN = {"type": "yarn", "factor": 16.0, "original_max_position_embeddings": 32}
SHARED_CHOICE = {"num_hidden_layers": 4, "indexer_types": ["full", "shared", "full", "shared"]}

# Each indexer has enough heads that no score is exactly zero, since transformers breaks ties in no fixed way.
SPARSE_FAMILIES = {
    "deepseek-v3.2": ("deepseek_v32", {"rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}}),
    "glm-5": ("glm_moe_dsa", {}),
    "glm-5.2": ("glm_moe_dsa", SHARED_CHOICE),
    "deepseek-v4": ("deepseek_v4", {"rope_scaling": YARN}),
}


def write_sparse(folder, name, **changes):
    """Returns the model itself, which has been through no file."""
    family, config = SPARSE_FAMILIES[name]
    return write_target(folder, family, **config | changes)


def add_sparse_mtp(folder, name):
    """Adds an MTP layer to a model that `write_sparse` wrote. Returns a model that has it as its one layer."""
    family, config = SPARSE_FAMILIES[name]
    if family == "deepseek_v4":
        return add_v4_mtp(folder)
    prefix = f"model.layers.{config.get('num_hidden_layers', 2)}."
    rope = {key: value for key, value in config.items() if key == "rope_scaling"}
    donor = build(family, 1, num_hidden_layers=1, first_k_dense_replace=0, **rope)
    layer = {prefix + key.removeprefix("0."): value for key, value in layers_of(donor, "").items()}
    shapes = {f"{prefix}{norm}.weight": (HIDDEN,) for norm in ("enorm", "hnorm", "shared_head.norm")}
    shapes[f"{prefix}eh_proj.weight"] = (HIDDEN, 2 * HIDDEN)
    extend(folder, split_experts(layer) | noise(shapes), num_nextn_predict_layers=1)
    return donor


def write_with_drafter(folder, name, decoding_type, **changes):
    """Writes a model with a drafter of that type, and returns the `speculative_config`."""
    write_sparse(folder, name, **changes)
    if decoding_type == "MTP":
        add_sparse_mtp(folder, name)
    else:
        add_v4_dspark(folder)
    return {"decoding_type": decoding_type, "max_draft_len": 3}
