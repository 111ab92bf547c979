"""Checkpoints for tests: the trained pair in tests/data, and random ones written by transformers."""

import json
import shutil
from pathlib import Path

import torch
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

DATA = Path(__file__).parents[1] / "data"
TARGET = DATA / "target"
CASES = json.loads((DATA / "pard" / "expected.json").read_text())["cases"]
PROMPTS = [case["prompt"] for case in CASES]

TINY = {
    "vocab_size": 300,
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
EXPERTS = {"moe_intermediate_size": 24, "num_experts_per_tok": 3}
GROUPED = EXPERTS | {"n_routed_experts": 12, "n_group": 3, "topk_group": 2, "first_k_dense_replace": 1}
DEEPSEEK = GROUPED | {
    "num_key_value_heads": 4,
    "q_lora_rank": 20,
    "kv_lora_rank": 28,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 12,
    "v_head_dim": 10,
}
CHATML = (
    "{% for message in messages %}[{{ message.role }}] {{ message.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant] {{ opening }}{% endif %}"
)
MARKER = "<｜tool▁call｜>"
OPENER = "<|start|>"


def write_model(folder, family="llama", *, seed=0, dtype=torch.bfloat16, tokenizer=True, shard="1GB", **config):
    """Every parameter is random, norms and biases too, so that leaving one out shows."""
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **TINY | config))
    for name, parameter in model.named_parameters():
        torch.nn.init.normal_(parameter, *((1, 0.2) if "norm" in name else (0, 0.15)))
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.normal_(0, 0.15)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard)
    if tokenizer:
        byte_tokenizer().save_pretrained(folder)
    return folder


def byte_tokenizer(text="the café sells naïve 寿司 and the tea " * 20):
    """Byte-level, so that a random model splits characters across tokens all the time."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=280, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([text], trainer)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<eos>")


def sentencepiece_tokenizer():
    """Drops a leading space, and spells unknown characters in bytes, as Llama 2 and Mistral do."""
    pieces = ["<s>", "</s>", "▁", "t", "e", "a", "▁t", "▁te", "▁tea", "▁▁", *(f"<0x{byte:02X}>" for byte in range(256))]
    merges = [("▁", "t"), ("▁t", "e"), ("▁te", "a"), ("▁", "▁")]
    tokenizer = Tokenizer(models.BPE({piece: token for token, piece in enumerate(pieces)}, merges, byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    tokenizer.decoder = decoders.Sequence(steps)
    return _with_markers(PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>"))


def word_tokenizer():
    """Has no decoder, and so puts a space between any two tokens."""
    tokenizer = Tokenizer(models.WordLevel({"<unk>": 0, "tea": 1, "a": 2, "t": 3}, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    return _with_markers(PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<eos>"))


def _with_markers(tokenizer):
    tokenizer.add_tokens([AddedToken(marker, special=True, normalized=False) for marker in (MARKER, OPENER)])
    return tokenizer


# One for each way in which decoders treat spaces and split characters, each with two more special tokens.
TOKENIZER_STYLES = {
    "bytes": lambda: _with_markers(byte_tokenizer()),
    "sentencepiece": sentencepiece_tokenizer,
    "words": word_tokenizer,
}


def with_chat_template(folder, template=CHATML):
    (folder / "chat_template.jinja").write_text(template)
    return folder


def copy_model(source, folder, **config):
    shutil.copytree(source, folder)
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    return folder


def oracle(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()


def self_drafting(max_draft_len=4, target=TARGET, **options):
    """The target as its own drafter, so that every draft is accepted."""
    given = {"speculative_model": target, "max_draft_len": max_draft_len, "draft_quantization": "none"}
    return {"decoding_type": "Draft_Target", "adaptive": False} | given | options


def unplanned(options):
    """Unless a config says otherwise, every draft is verified, so that what a test sees does not depend on timings."""
    if isinstance(speculation := options.get("speculative_config"), dict):
        return options | {"speculative_config": {"adaptive": False} | speculation}
    return options
