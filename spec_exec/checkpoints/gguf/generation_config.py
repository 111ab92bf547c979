"""Turns the metadata of a GGUF model into the generation_config.json of transformers."""

from typing import Any

from gguf import TokenType

from spec_exec.checkpoints.gguf.metadata import Metadata, StringArray
from spec_exec.checkpoints.gguf.tokenizer import read_token_types

_SAMPLING_KEYS = {"temp": "temperature", "top_p": "top_p", "min_p": "min_p", "penalty_repeat": "repetition_penalty"}
# A file has keys for at most three tokens that end a text, and often fills only one. The others go by their spelling.
_END_TOKENS = frozenset(
    {
        "</s>",
        "<end_of_turn>",
        "<eos>",
        "<turn|>",
        "<|call|>",
        "<|end|>",
        "<|end_of_text|>",
        "<|endoftext|>",
        "<|eom_id|>",
        "<|eot_id|>",
        "<|im_end|>",
        "<|return|>",
        "<|tool_response>",
    }
)


def read_generation_config(metadata: Metadata) -> dict[str, Any]:
    """Returns the generation_config.json of the model: the tokens that end a text, and its advice on sampling."""
    vocabulary = metadata.under("tokenizer.ggml")
    end_ids = {vocabulary.get(f"{role}_token_id", int) for role in ("eos", "eot", "eom")}
    pieces = vocabulary.get("tokens", StringArray)
    if pieces is not None:
        token_types = read_token_types(vocabulary, pieces.count)
        controls = ((token, piece) for token, piece in enumerate(pieces) if token_types[token] == TokenType.CONTROL)
        named = {piece: token for token, piece in controls if piece in _END_TOKENS}
        if "<|return|>" in named:  # in gpt-oss, `<|end|>` ends only a message, and the answer follows the thought's
            named.pop("<|end|>", None)
        end_ids.update(named.values())

    sampling = metadata.under("general.sampling")
    config: dict[str, Any] = {name: sampling.get(key, float) for key, name in _SAMPLING_KEYS.items()}
    config["top_k"] = sampling.get("top_k", int)
    config["eos_token_id"] = sorted(token for token in end_ids if token is not None)
    return {name: value for name, value in config.items() if value is not None}
