"""QuaRot's rotation of a checkpoint, in ModelSlim's layout."""

import json
import re

import torch
from safetensors.torch import load_file, save_file

from tiny_models import copy_model

# Each norm on the residual stream, and the matrices that read its output.
READERS = {
    "input_layernorm": r"self_attn\.([qkv]_proj|q_a_proj|kv_a_proj_with_mqa|indexer\.(wk|weights_proj))",
    "post_attention_layernorm": r"mlp\.(.*(gate|up)_proj|gate)",
}


def orthogonal(size):
    return torch.linalg.qr(torch.randn(size, size, generator=torch.Generator().manual_seed(0), dtype=torch.float64)).Q


def describe(folder, rotation, **more):
    (folder / "optional").mkdir(exist_ok=True)
    save_file({"global_rotation": rotation.float().contiguous()}, folder / "optional/quarot.safetensors")
    where = {"quarot": {"rotation_map": {"global_rotation": "optional/quarot.safetensors"}}}
    description = {"is_rot_used": True, "optional": where, "lm_head.weight": "FLOAT"} | more
    (folder / "quant_model_description.json").write_text(json.dumps(description))
    return folder


def rotate(source, folder, rotation):
    """The gains go into the matrices after them, so the stream is exactly h Q and the logits are as before."""
    stored = {name: value.double() for name, value in load_file(source / "model.safetensors").items()}
    result = dict(stored)
    for name, value in stored.items():
        layer, part = re.match(r"(model\.layers\.\d+\.)?(.*?)(?:\.weight)?$", name).groups()
        norm = next((f"{layer}{norm}" for norm, readers in READERS.items() if re.fullmatch(readers, part)), None)
        if norm or part == "lm_head":
            gain = f"{norm or 'model.norm'}.weight"
            result[name], result[gain] = value * stored[gain] @ rotation, torch.ones_like(stored[gain])
        elif part.endswith(("o_proj", "down_proj")):
            result[name] = rotation.T @ value
        elif part.endswith("embed_tokens"):
            result[name] = value @ rotation
    copy_model(source, folder, dtype="float32")
    save_file({name: value.float().contiguous() for name, value in result.items()}, folder / "model.safetensors")
    return describe(folder, rotation)
