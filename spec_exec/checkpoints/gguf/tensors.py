"""`TensorMapper`: presents the tensors of a GGUF model with the names and the layouts that transformers gives them."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from spec_exec.checkpoints.gguf.header import Header, TensorEntry
from spec_exec.checkpoints.gguf.sources import PlainTensor, TensorSource
from spec_exec.errors import CheckpointError

# A tensor's name is that of its module, and then its *kind*, which for a few is empty.
_TENSOR = re.compile(r"(blk\.(?P<layer>\d+)\.)?(?P<module>.*?)(?P<kind>\.weight|\.bias|\.scale|)", re.DOTALL)
_LAYER_KEY = re.compile(r"layers\.(?P<layer>\d+)\.(?P<module>.+?)(?P<kind>\.weight|\.bias|)")
_EXPERT_MODULE = re.compile(r".*experts\.\d+\.(?P<projection>\w+)")
# Each of these holds all of a layer's experts. The numbers say which of gate, up and down it has of each.
_STACKED_EXPERTS = {"ffn_gate_exps": (0,), "ffn_up_exps": (1,), "ffn_down_exps": (2,), "ffn_gate_up_exps": (0, 1)}
_EXPERT_COUNT_KEYS = ("n_routed_experts", "num_experts", "num_local_experts")

Sources = Iterator[tuple[str, TensorSource]]
"""Keys of transformers, each with the way to read its tensor."""


class TensorMapper:
    """Finds the tensors of transformers that each tensor of a file holds.

    It serves an architecture that changes nothing but the names. The others extend its tables and its public methods.
    """

    outer_keys: Mapping[str, str] = {
        "token_embd.weight": "model.embed_tokens.weight",
        "output_norm.weight": "model.norm.weight",
        "output.weight": "lm_head.weight",
    }
    # The modules within a layer, each of which has a weight and perhaps a bias.
    modules: Mapping[str, str] = {
        "attn_norm": "input_layernorm",
        "attn_q": "self_attn.q_proj",
        "attn_k": "self_attn.k_proj",
        "attn_v": "self_attn.v_proj",
        "attn_output": "self_attn.o_proj",
        "attn_q_norm": "self_attn.q_norm",
        "attn_k_norm": "self_attn.k_norm",
        "ffn_norm": "post_attention_layernorm",
        "post_attention_norm": "post_attention_layernorm",
        "ffn_gate": "mlp.gate_proj",
        "ffn_up": "mlp.up_proj",
        "ffn_down": "mlp.down_proj",
        "ffn_gate_inp": "mlp.gate",
    }
    parameters: Mapping[str, str] = {}  # the other tensors within a layer, by their whole names
    experts_module = "mlp.experts"
    expert_projections = ("gate_proj", "up_proj", "down_proj")
    rope_tensors: tuple[str, ...] = ("rope_freqs.weight",)  # those that have been read into the config

    def __init__(self, header: Header, config: dict[str, Any]) -> None:
        self.header = header
        self.config = config
        self._model_name = header.metadata.model_name

    def map_tensors(self) -> dict[str, TensorSource]:
        """Returns how to read each tensor, by its key in transformers. It refuses one that it cannot place."""
        for name in self.header.rope_tensors:
            if name not in self.rope_tensors:
                raise self._unknown_error(name)
        return {key: source for entry in self.header.tensors.values() for key, source in self._sources(entry)}

    def stored_name(self, name: str) -> str:
        """Returns GGUF's name for a tensor that transformers has under `model.`, whether or not the file holds it."""
        in_layer = _LAYER_KEY.fullmatch(name)
        if in_layer is None:
            return next((stored for stored, key in self.outer_keys.items() if key.removeprefix("model.") == name), name)
        module = in_layer["module"]
        kind = in_layer["kind"]
        names = [stored + kind for stored, own in self.modules.items() if own == module]
        names += [stored for stored, own in self.parameters.items() if own == module + kind]
        expert = _EXPERT_MODULE.fullmatch(module)
        if expert is not None and expert["projection"] in self.expert_projections:
            index = self.expert_projections.index(expert["projection"])
            names += [stored + kind for stored, indices in _STACKED_EXPERTS.items() if index in indices]
        spellings = [f"blk.{in_layer['layer']}.{stored}" for stored in names] or [name]
        return next((spelling for spelling in spellings if spelling in self.header.tensors), spellings[0])

    def key(self, layer: int, name: str) -> str:
        """Returns the key of a tensor that has this name within the file's block `layer`."""
        return f"model.layers.{layer}.{name}"

    def fused_parts(self, layer: int) -> dict[str, dict[str, int]]:
        """Returns the modules that may hold several others one after another, and the number of rows of each."""
        return {"attn_qkv": qkv_rows(self.config)} if "head_dim" in self.config else {}

    def convert(self, layer: int | None, module: str, entry: TensorEntry) -> TensorSource:
        """Returns how to read a tensor of GGUF's `module`, which is in a layer or else outside them all."""
        return PlainTensor(entry)

    def layer_sources(self, layer: int, module: str, kind: str, entry: TensorEntry) -> Sources:
        """Yields what one tensor of a layer holds."""
        parts = self.fused_parts(layer).get(module)
        if module + kind in self.parameters:
            yield self.key(layer, self.parameters[module + kind]), self.convert(layer, module, entry)
        elif kind not in (".weight", ".bias"):
            raise self._unknown_error(entry.name)
        elif parts is not None:
            self.check_shape(entry, sum(parts.values()), *entry.shape[1:])
            for part, rows in zip(parts, entry.split(list(parts.values())), strict=True):
                yield from self.layer_sources(layer, part, kind, rows)
        elif module in self.modules:
            yield self.key(layer, self.modules[module] + kind), self.convert(layer, module, entry)
        elif module in _STACKED_EXPERTS and kind == ".weight":
            yield from self._experts(layer, module, entry)
        else:
            raise self._unknown_error(entry.name)

    def require(self, name: str, *shape: int) -> TensorEntry:
        """Returns a tensor that the file must hold in this shape."""
        if name not in self.header.tensors:
            raise CheckpointError(f"{self._model_name} lacks the tensor {name}. Convert the model again.")
        self.check_shape(self.header.tensors[name], *shape)
        return self.header.tensors[name]

    def check_shape(self, entry: TensorEntry, *shape: int) -> None:
        if entry.shape != shape:
            raise CheckpointError(
                f"{self._model_name} stores {entry.name} as {list(entry.shape)}, but its metadata implies "
                f"{list(shape)}. Convert the model again."
            )

    def _sources(self, entry: TensorEntry) -> Sources:
        parsed = _TENSOR.fullmatch(entry.name)
        assert parsed is not None
        if entry.name in self.outer_keys:
            yield self.outer_keys[entry.name], self.convert(None, parsed["module"], entry)
        elif parsed["layer"] is not None:
            yield from self.layer_sources(int(parsed["layer"]), parsed["module"], parsed["kind"], entry)
        else:
            raise self._unknown_error(entry.name)

    def _experts(self, layer: int, module: str, entry: TensorEntry) -> Sources:
        """Yields each expert's own matrices, from a stack of all."""
        num_experts = next((self.config[key] for key in _EXPERT_COUNT_KEYS if key in self.config), None)
        if num_experts is None:
            raise self._unknown_error(entry.name)
        size = self.config["moe_intermediate_size" if "moe_intermediate_size" in self.config else "intermediate_size"]
        shape = (size, self.config["hidden_size"])
        num_rows, num_columns = reversed(shape) if module == "ffn_down_exps" else shape
        projections = [self.expert_projections[index] for index in _STACKED_EXPERTS[module]]
        self.check_shape(entry, num_experts, len(projections) * num_rows, num_columns)
        for index, expert in enumerate(entry.unstack()):
            for projection, rows in zip(projections, expert.split([num_rows] * len(projections)), strict=True):
                yield self.key(layer, f"{self.experts_module}.{index}.{projection}.weight"), PlainTensor(rows)

    def _unknown_error(self, name: str) -> CheckpointError:
        return CheckpointError(
            f"{self._model_name} holds the tensor {name}, for which {self.config['model_type']} has no use. "
            "Use the model's safetensors checkpoint."
        )


def qkv_rows(config: Mapping[str, Any]) -> dict[str, int]:
    """Returns the numbers of outputs of the query, key and value projections."""
    key_rows = config["num_key_value_heads"] * config["head_dim"]
    return {"attn_q": config["num_attention_heads"] * config["head_dim"], "attn_k": key_rows, "attn_v": key_rows}
