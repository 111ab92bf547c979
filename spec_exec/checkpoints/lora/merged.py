"""`MergedCheckpoint`: a base model and a LoRA adapter, which look like one checkpoint to whatever loads them."""

import copy
import logging
import re
from functools import partial
from pathlib import Path
from typing import Any

import torch

from spec_exec.checkpoints.chat_templates import read_chat_templates
from spec_exec.checkpoints.files import ModelFiles
from spec_exec.checkpoints.lora.adapter import Adapter, bare_name
from spec_exec.checkpoints.lora.settings import LoraSettings
from spec_exec.checkpoints.source import Checkpoint
from spec_exec.checkpoints.stored import StoredTensor
from spec_exec.checkpoints.tokenizer import Tokenizer, has_tokenizer, load_tokenizer
from spec_exec.checkpoints.transformers_config import parse_config, reading_config
from spec_exec.errors import CheckpointError
from spec_exec.kernels.formats import UNQUANTISED, WeightFormat

logger = logging.getLogger(__name__)

_HEAD = "lm_head"
_HEAD_WEIGHT = "lm_head.weight"
# What the families call the matrices that have a row for each token.
_EMBEDDING = re.compile(r"(\w+\.)*(embed_tokens|wte|word_embeddings|embed_in|tok_embeddings|embeddings)\.weight")
_VOCABULARY_HEAD = re.compile(r"(lm_head|embed_out)\.(weight|bias)")
_LAYER = re.compile(r"(layers|h)\.(?P<index>\d+)\.")


class MergedCheckpoint(Checkpoint):
    """A base model with an adapter merged in, one matrix at a time as each is read. It goes by the adapter's name.

    If the base model's head is tied to its embedding and the adapter changes only one of them, or the two differently,
    they are untied. That is the model that was trained, whereas peft's own merge would apply each update to both.
    """

    def __init__(self, base: Checkpoint, adapter_files: ModelFiles, settings: LoraSettings) -> None:
        """Fetches the adapter's weights, since only they say how large the vocabulary is, and which matrices change."""
        base.check_readable()
        self.name = adapter_files.name
        self.files = base.files
        self.is_gguf = base.is_gguf
        self.config_name = base.config_name
        self._base = base
        self._adapter_files = adapter_files
        self._adapter = Adapter(adapter_files, settings, family=str(base.config.get("model_type")))

        with reading_config(base.name):
            base_config = parse_config(base.config)
            text_config = base_config.get_text_config(decoder=True)
            was_tied = any(getattr(config, "tie_word_embeddings", False) for config in (base_config, text_config))
            self._check_against_config(text_config.num_hidden_layers, text_config.hidden_size)
        self._unties = was_tied and self._changes_vocabulary_matrices() and not self._only_resizes_tied_matrix()
        self._was_tied = was_tied
        self.config = self._merged_config()
        self._warn_of_lost_quantisation()

    def open_partner(self, name: str) -> Checkpoint:
        """Opens a drafter. The adapter's name leads to this merged model, and the base model's to that model alone."""
        return self if self.is_named(name) else self._base.open_partner(name)

    def check_readable(self) -> None:
        self._base.check_readable()

    def quantisation(self) -> str | None:
        return self._base.quantisation()

    def stored_format(self, module: str) -> WeightFormat:
        if self._adapter.changes(bare_name(module)):
            return UNQUANTISED
        if module == _HEAD and self._unties:  # the head is the embedding, as it was before any training
            is_replaced = any(_EMBEDDING.fullmatch(name) for name in self._adapter.frozen)
            return UNQUANTISED if is_replaced else self._base.stored_format("embed_tokens")
        return self._base.stored_format(module)

    def stored_name(self, name: str) -> str:
        return self._base.stored_name(name)

    def has_tokenizer(self) -> bool:
        return has_tokenizer(self._adapter_files) or self._base.has_tokenizer()

    def load_tokenizer(self, *, use_fast: bool = True) -> Tokenizer:
        """Loads the tokenizer and the chat template. Each is the adapter's if it has one, and else the base model's."""
        if has_tokenizer(self._adapter_files):
            tokenizer = load_tokenizer(self._adapter_files, use_fast=use_fast)
            if tokenizer.chat_template is None and self._base.has_tokenizer():
                tokenizer.chat_template = self._base.load_tokenizer(use_fast=use_fast).chat_template
            return tokenizer

        tokenizer = self._base.load_tokenizer(use_fast=use_fast)
        tokenizer.chat_template = read_chat_templates(self._adapter_files) or tokenizer.chat_template
        return tokenizer

    def find(self, filename: str) -> Path | None:
        return self._base.find(filename)

    def read_json(self, filename: str) -> dict[str, Any] | None:
        if filename == "generation_config.json":
            return self._adapter_files.read_json(filename) or self._base.read_json(filename)
        return self._base.read_json(filename)

    def weight_files(self) -> list[Path]:
        return self._base.weight_files()

    def listed_tensors(self) -> list[str] | None:
        names = self._base.listed_tensors()
        if names is not None and self._unties and _HEAD_WEIGHT not in names:
            return [*names, _HEAD_WEIGHT]
        return names

    def tensors(self) -> dict[str, StoredTensor]:
        """Returns the merged model's tensors. It refuses an adapter with any tensor that the base has no place for."""
        base_tensors = self._base.tensors()
        keys = {self._adapter.common_name(key): key for key in base_tensors}
        tensors = {name: base_tensors[key] for name, key in keys.items()}

        # The base model as training found it, then the modules that were trained whole, and then the updates.
        self._replace(tensors, self._adapter.frozen)
        if self._unties:
            self._untie(tensors)
        self._replace(tensors, self._adapter.trained)
        self._apply_updates(tensors)
        return {keys.get(name, name): tensor for name, tensor in tensors.items()}

    def _replace(self, tensors: dict[str, StoredTensor], replacements: dict[str, StoredTensor]) -> None:
        for name, replacement in replacements.items():
            if name == _HEAD_WEIGHT and name not in tensors and self._was_tied:
                continue  # it is the embedding, which is replaced too, or which `_untie` replaces with it
            if name not in tensors:
                raise self._misfit(f"it holds {name}, which that model lacks")
            shape = tensors[name].shape
            if _has_row_per_token(name):
                shape = (*replacement.shape[:1], *shape[1:])  # the vocabulary may have been resized
            if replacement.shape != shape:
                raise self._misfit(f"its {name} is {list(replacement.shape)}, and that model's is {list(shape)}")
            tensors[name] = replacement

    def _untie(self, tensors: dict[str, StoredTensor]) -> None:
        """Gives the head an entry of its own. A frozen copy of either of the two tied matrices stands for both."""
        embeddings = [name for name in tensors if _EMBEDDING.fullmatch(name)]
        if not embeddings:
            raise self._misfit("it changes a tied head, and that model's embedding goes by an unknown name")
        embedding = min(embeddings, key=len)  # any other is deeper inside the model
        if _HEAD_WEIGHT in self._adapter.frozen:
            self._replace(tensors, {embedding: self._adapter.frozen[_HEAD_WEIGHT]})
        if _HEAD_WEIGHT not in tensors or embedding in self._adapter.frozen:
            tensors[_HEAD_WEIGHT] = tensors[embedding]

    def _apply_updates(self, tensors: dict[str, StoredTensor]) -> None:
        for module, update in self._adapter.updates.items():
            weight = tensors.get(f"{module}.weight")
            if weight is None:
                raise self._misfit(f"it updates {module}, which that model lacks")
            if weight.shape != update.shape:
                raise self._misfit(f"it takes {module} to be {list(update.shape)}, and it is {list(weight.shape)}")
            tensors[f"{module}.weight"] = StoredTensor(weight.shape, partial(update.merge, weight))

            if update.bias is not None:
                bias = tensors.get(f"{module}.bias")
                if bias is None:
                    raise self._misfit(f"its lora_bias adds to {module}.bias, which that model lacks")
                tensors[f"{module}.bias"] = StoredTensor(bias.shape, partial(update.merge_bias, bias))

    def _check_against_config(self, num_layers: int, hidden_size: int) -> None:
        """Refuses an adapter that was made for a model of another size, before that model's weights are fetched."""
        for module, update in self._adapter.updates.items():
            layer = _LAYER.match(module)
            if layer is None:
                continue
            if int(layer["index"]) >= num_layers:
                raise self._misfit(f"it updates {module}, and that model has {num_layers} layers")
            if module.endswith(("self_attn.q_proj", "self_attn.v_proj")) and update.shape[1] != hidden_size:
                raise self._misfit(f"it gives {module} {update.shape[1]} inputs, and the hidden size is {hidden_size}")

    def _changes_vocabulary_matrices(self) -> bool:
        names = [*self._adapter.whole_tensors(), *(f"{module}.weight" for module in self._adapter.updates)]
        return any(name == _HEAD_WEIGHT or _EMBEDDING.fullmatch(name) for name in names)

    def _only_resizes_tied_matrix(self) -> bool:
        """Returns whether the adapter replaces the embedding and the head with equal matrices, and updates neither."""
        if any(_has_row_per_token(f"{module}.weight") for module in self._adapter.updates):
            return False
        trained = self._adapter.trained
        embeddings = [tensor for name, tensor in trained.items() if _EMBEDDING.fullmatch(name)]
        if len(embeddings) != 1 or _HEAD_WEIGHT not in trained:
            return False
        return torch.equal(torch.as_tensor(embeddings[0].read()), torch.as_tensor(trained[_HEAD_WEIGHT].read()))

    def _merged_config(self) -> dict[str, Any]:
        """Returns the base model's config, with the adapter's vocabulary, and with the head untied if it has to be."""
        config = copy.deepcopy(self._base.config)
        text_config = config.get("text_config") or config
        for name, tensor in self._adapter.whole_tensors().items():
            if _has_row_per_token(name) and tensor.shape:
                text_config["vocab_size"] = tensor.shape[0]
        if self._unties:
            config["tie_word_embeddings"] = False
            text_config["tie_word_embeddings"] = False
        return config

    def _warn_of_lost_quantisation(self) -> None:
        whole_tensors = self._adapter.whole_tensors()
        replaced = {name.removesuffix(".weight") for name, tensor in whole_tensors.items() if len(tensor.shape) == 2}
        changed = replaced | self._adapter.updates.keys()
        num_widened = sum(self._base.stored_format(module).is_quantised for module in changed)
        if num_widened:
            logger.warning(
                "%s changes %d quantised matrices of %s. They are held as floats, which takes more memory and time, "
                "since quantising them again would lose much of the change. To avoid that, merge it into the 16-bit "
                "model, with quantization: int8 or int4.",
                self.name,
                num_widened,
                self._base.name,
            )

    def _misfit(self, reason: str) -> CheckpointError:
        return CheckpointError(
            f"The adapter {self.name} does not fit {self._base.name}: {reason}. Use the model that it was trained on."
        )


def _has_row_per_token(name: str) -> bool:
    return bool(_EMBEDDING.fullmatch(name) or _VOCABULARY_HEAD.fullmatch(name))
