"""A checkpoint's tokenizer gives the ids of its tokenizer.json, and its EOS ids and templates are always found."""

import json

import pytest
import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers

from spec_exec import CheckpointError
from spec_exec.checkpoints.files import ModelFiles
from spec_exec.checkpoints.source import Checkpoint
from spec_exec.checkpoints.tokenizer import end_of_sequence_ids, load_tokenizer

import mock_hub
from tiny_models import sentencepiece_tokenizer

TEXTS = ["the tea  2024 café", " a\n\n 12", "<s>tea<|end|> tea", "寿司"]
NAMED = [{"name": "default", "template": "plain"}, {"name": "tool_use", "template": "tools"}]


@pytest.fixture(scope="module")
def digit_splitting():
    """Byte-level with a rule for digits, as SmolLM2's is. It has merges that the rule keeps from being used."""
    tokenizer = tokenizers.Tokenizer(models.BPE())
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.pre_tokenizer = to_bytes
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=["<|end|>"], initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(TEXTS, trainer)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), to_bytes])
    return tokenizer


def write(folder, tokenizer, files):
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    for name, content in ({"config.json": {"model_type": "llama"}} | files).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return str(folder)


@pytest.mark.parametrize("label", ["LlamaTokenizerFast", "GPT2Tokenizer", "Qwen2Tokenizer", None])
@pytest.mark.parametrize("style", ["bytes", "sentencepiece"])
def test_the_ids_are_those_of_tokenizer_json_whatever_class_is_named(digit_splitting, tmp_path, style, label):
    original = digit_splitting if style == "bytes" else sentencepiece_tokenizer().backend_tokenizer
    settings = {"tokenizer_class": label, "add_bos_token": False, "add_prefix_space": True, "legacy": False}
    tokenizer = load_tokenizer(ModelFiles(write(tmp_path, original, {"tokenizer_config.json": settings})))
    for text in TEXTS:
        ids = original.encode(text).ids
        assert tokenizer.encode(text) == ids
        assert tokenizer.decode(ids) == original.decode(ids, skip_special_tokens=False)


@pytest.mark.parametrize(
    ("settings", "token", "expected"), [({}, 0, "<|end|>"), ({"eos_token": None}, 0, None), ({}, 2, None)]
)
def test_an_unnamed_eos_token_is_the_special_one_in_the_config(digit_splitting, tmp_path, settings, token, expected):
    files = {"tokenizer_config.json": settings, "config.json": {"model_type": "gpt2", "eos_token_id": token}}
    assert load_tokenizer(ModelFiles(write(tmp_path, digit_splitting, files))).eos_token == expected


@pytest.mark.parametrize(
    ("generation_config", "config", "expected"),
    [
        ({"eos_token_id": [5, 6]}, {"eos_token_id": 7}, {5, 6}),
        ({"temperature": 0.6}, {"eos_token_id": 7}, {7}),
        ({"eos_token_id": []}, {"eos_token_id": [7, 8], "text_config": {"eos_token_id": 9}}, {7, 8}),
        ({"eos_token_id": None}, {"eos_token_id": None, "text_config": {"eos_token_id": 9}}, {9}),
        (None, {"text_config": {"eos_token_id": 9}, "vision_config": {"eos_token_id": 4}}, {9}),
        (None, {}, set()),
    ],
)
def test_eos_ids_come_from_the_first_place_that_has_any(digit_splitting, tmp_path, generation_config, config, expected):
    files = {"config.json": config, "tokenizer_config.json": {"eos_token": "<|end|>"}}
    if generation_config is not None:
        files["generation_config.json"] = generation_config
    checkpoint = Checkpoint(write(tmp_path, digit_splitting, files))
    assert end_of_sequence_ids(checkpoint, None) == expected
    assert end_of_sequence_ids(checkpoint, checkpoint.load_tokenizer()) == expected | {0}


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, None),
        ({"chat_template.jinja": "plain", "tokenizer_config.json": {"chat_template": "older"}}, "plain"),
        ({"tokenizer_config.json": {"chat_template": None}, "chat_template.json": {"chat_template": "plain"}}, "plain"),
        ({"processor_config.json": {"chat_template": "plain"}}, "plain"),
        ({"preprocessor_config.json": {"chat_template": "plain"}}, "plain"),
        ({"tokenizer_config.json": {"chat_template": NAMED}}, {"default": "plain", "tool_use": "tools"}),
        ({"chat_template.json": {"chat_template": NAMED}}, {"default": "plain", "tool_use": "tools"}),
        (
            {"additional_chat_templates/tool_use.jinja": "tools", "tokenizer_config.json": {"chat_template": "plain"}},
            {"default": "plain", "tool_use": "tools"},
        ),
    ],
)
def test_templates_are_found_in_a_folder_and_on_the_hub(digit_splitting, tmp_path, files, expected):
    folder = write(tmp_path / "model", digit_splitting, files)
    assert load_tokenizer(ModelFiles(folder)).chat_template == expected
    with mock_hub.serving(tmp_path / "cache") as hub:
        commit = hub.publish("someone/model", tmp_path / "model")
        assert load_tokenizer(ModelFiles("someone/model")).chat_template == expected
        hub.failures["/"] = 503
        assert load_tokenizer(ModelFiles("someone/model", commit)).chat_template == expected


def test_a_template_that_is_not_one_is_refused(digit_splitting, tmp_path):
    folder = write(tmp_path, digit_splitting, {"chat_template.json": {"chat_template": [1]}})
    with pytest.raises(CheckpointError, match=r"chat_template\.json .* is not a template"):
        load_tokenizer(ModelFiles(folder))


@pytest.mark.parametrize(
    ("marked", "use_fast", "loads"),
    [
        ("config.json", True, True),
        ("chat_template.jinja", True, True),
        ("config.json", False, False),
        ("tokenizer.json", True, False),
        ("tokenizer_config.json", True, False),
        ("special_tokens_map.json", True, False),
    ],
)
def test_a_byte_order_mark_is_passed_over_or_named(tmp_path, digit_splitting, marked, use_fast, loads):
    others = {"tokenizer_config.json": {}, "special_tokens_map.json": {}, "chat_template.jinja": "plain"}
    write(tmp_path, digit_splitting, others)
    (tmp_path / marked).write_text((tmp_path / marked).read_text("utf-8"), "utf-8-sig")
    checkpoint = Checkpoint(str(tmp_path))
    if loads:
        assert checkpoint.load_tokenizer(use_fast=use_fast).chat_template == "plain"
    else:
        with pytest.raises(CheckpointError, match=f"The {marked} of .* byte order mark"):
            checkpoint.load_tokenizer(use_fast=use_fast)
