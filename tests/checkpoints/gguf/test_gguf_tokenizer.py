"""The tokenizer in a GGUF file, against transformers' own for each family, and against SentencePiece's rule."""

import json
import random
from itertools import pairwise

import llguidance.hf
import pytest
from gguf import TokenType
from tokenizers import Regex, Tokenizer, models, pre_tokenizers, trainers
from transformers import GemmaTokenizer, GPT2Tokenizer, LlamaTokenizer, Qwen2Tokenizer, Qwen3_5Tokenizer
from transformers.convert_slow_tokenizer import TikTokenConverter

from spec_exec import CheckpointError, GuidedDecodingParams, SamplingParams
from spec_exec.checkpoints.gguf.file_names import locate
from spec_exec.checkpoints.gguf.header import read_header
from spec_exec.checkpoints.gguf.splitters import SPLITTERS
from spec_exec.checkpoints.gguf.tokenizer import build_tokenizer
from spec_exec.checkpoints.opening import open_checkpoint
from spec_exec.checkpoints.tokenizer import end_of_sequence_ids

from gguf_files import write_file, write_gguf
from tiny_models import CHATML, copy_model, with_chat_template

FRAGMENTS = [*"ab Z17.'\n\r\t/é寿司٣²😀", "e\u0301", "कि", "  ", "the", "Tea", "'s", "'LL", "2024", " (", "!!"]


def random_texts(seed, count=100):
    rng = random.Random(seed)
    return ["".join(rng.choices(FRAGMENTS, k=rng.randrange(1, 20))) for _ in range(count)]


@pytest.fixture
def open_with(random_model, tmp_path):
    """Opens a model with these keys under `tokenizer.ggml`. With `tokens`, none of its own is left."""

    def open_model(other=None, **values):
        if "tokens" in values:
            values = dict.fromkeys(["token_type", "merges", "eos_token_id", "pre"]) | values
        metadata = {f"tokenizer.ggml.{key}": value for key, value in values.items()} | (other or {})
        return open_checkpoint(str(write_gguf(random_model, tmp_path / "model.gguf", metadata=metadata)))

    return open_model


@pytest.fixture(scope="module")
def unbounded_bpe():
    """A vocabulary whose merges cross words, so that the ids show wherever a text is cut."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = trainers.BpeTrainer(
        vocab_size=900, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    tokenizer.train_from_iterator(random_texts(seed=0, count=1000), trainer)
    model = json.loads(tokenizer.to_str())["model"]
    return model["vocab"], [tuple(merge) for merge in model["merges"]]


def digits_then_gpt2(vocab, merges):
    tokenizer = GPT2Tokenizer(vocab, merges)
    steps = [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    return tokenizer


def llama3(vocab, merges):
    tokenizer = GPT2Tokenizer(vocab, merges)
    split = pre_tokenizers.Split(Regex(TikTokenConverter().pattern), behavior="isolated")
    steps = [split, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.backend_tokenizer.model.ignore_merges = True
    return tokenizer


def byte_level_values(vocab, merges):
    return {"tokens": sorted(vocab, key=vocab.get), "merges": [" ".join(merge) for merge in merges], "bos_token_id": 0}


@pytest.mark.parametrize(
    ("pre", "original"),
    [
        ("gpt-2", GPT2Tokenizer),
        ("qwen2", Qwen2Tokenizer),
        ("qwen35", Qwen3_5Tokenizer),
        ("smollm", digits_then_gpt2),
        ("llama-bpe", llama3),
    ],
)
def test_byte_level_ids_are_the_originals(open_with, unbounded_bpe, pre, original):
    tokenizer = open_with(pre=pre, **byte_level_values(*unbounded_bpe)).load_tokenizer()
    texts = [text.replace("!", "?") for text in random_texts(seed=1)]  # "!" serves as BOS
    expected = original(*unbounded_bpe)(texts, add_special_tokens=False).input_ids
    assert tokenizer(texts, add_special_tokens=False).input_ids == expected
    assert tokenizer.encode("") == ([0] if pre == "llama-bpe" else [])


def test_kimi_cuts_chinese_from_other_letters(open_with, unbounded_bpe):
    splitter = open_with(pre="kimi-k2", **byte_level_values(*unbounded_bpe)).load_tokenizer().backend_tokenizer
    text = "Tea's寿司theTea 2024/\n"
    words = [text[start:end] for _, (start, end) in splitter.pre_tokenizer.pre_tokenize_str(text)]
    assert words == ["Tea's", "寿司", "the", "Tea", " ", "202", "4", "/\n"]


@pytest.mark.parametrize("pre", SPLITTERS)
@pytest.mark.sampled(6)
def test_no_splitter_loses_any_text(open_with, unbounded_bpe, pre):
    tokenizer = open_with(pre=pre, **byte_level_values(*unbounded_bpe)).load_tokenizer()
    texts = [text.replace("e\u0301", "é") for text in random_texts(seed=2)]
    assert tokenizer.batch_decode(tokenizer(texts, add_special_tokens=False).input_ids) == texts


@pytest.fixture(scope="module")
def sentencepiece():
    """The keys of a vocabulary of 300 pieces, whose scores are not in the order of their ids."""
    ordinary = [*"▁abZthe17'sTé.", "▁▁", "▁a", "ab", "▁ab", "ba", "aba", "th", "he", "the", "▁the", "▁t", "17", "'s"]
    ordinary += ["ea", "Te", "Tea", "▁T", "▁Tea", "aa", "bb", "▁b", "▁▁▁", "e▁", "et", "a▁", "b▁", ".."]
    single_bytes = [f"<0x{byte:02X}>" for byte in range(256)]
    types = [TokenType.UNKNOWN, TokenType.CONTROL, TokenType.CONTROL] + [TokenType.BYTE] * 256
    return {
        "model": "llama",
        "tokens": ["<unk>", "<s>", "</s>", *single_bytes, *ordinary],
        "token_type": [each.value for each in types + [TokenType.NORMAL] * len(ordinary)],
        "scores": [0.0] * 259 + [-float(rank) for rank in random.Random(0).sample(range(99), len(ordinary))],
        "unknown_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }


def sentencepiece_ids(text, values):
    """While two neighbours make a piece, the pair with the best score is joined. What is no piece becomes bytes."""
    ids = {piece: token for token, piece in enumerate(values["tokens"])}
    symbols = list(text.replace(" ", "▁"))
    while pairs := [(-values["scores"][ids[a + b]], at) for at, (a, b) in enumerate(pairwise(symbols)) if a + b in ids]:
        _, at = min(pairs)
        symbols[at : at + 2] = [symbols[at] + symbols[at + 1]]
    pieces = [[each] if each in ids else [f"<0x{byte:02X}>" for byte in each.encode()] for each in symbols]
    return [ids[piece] for run in pieces for piece in run]


@pytest.mark.parametrize(("add_space_prefix", "prefix"), [(None, " "), (False, "")])
def test_sentencepiece_ids_follow_its_rule(open_with, sentencepiece, add_space_prefix, prefix):
    tokenizer = open_with(add_space_prefix=add_space_prefix, **sentencepiece).load_tokenizer()
    for text in [" the", "  a", *random_texts(seed=3)]:
        assert tokenizer.encode(text) == [1, *sentencepiece_ids(prefix + text, sentencepiece)]
        assert tokenizer.decode(tokenizer.encode(text), skip_special_tokens=True) == text
    assert tokenizer.encode("<s>the</s>", add_special_tokens=False) == [1, *sentencepiece_ids("the", sentencepiece), 2]


@pytest.mark.parametrize("scheme", ["first", "always"])
def test_a_stated_scheme_places_spaces_as_transformers_does(open_with, sentencepiece, scheme):
    tokenizer = open_with(**sentencepiece, **{"metaspace.prepend_scheme": scheme}).load_tokenizer()
    vocab = {piece: token for token, piece in enumerate(sentencepiece["tokens"])}
    original = LlamaTokenizer(vocab, [("▁", "a")], legacy=scheme == "always")
    for text in "a", " a", "<s>a</s> a":
        assert tokenizer.tokenize(text) == original.tokenize(text)


def test_gemma4_has_the_ids_of_its_original_and_special_markers(open_with, sentencepiece):
    merges = [("h", "e"), ("t", "h"), ("t", "he"), ("▁", "▁"), ("▁", "the"), ("1", "7"), ("▁▁", "▁"), ("a", "▁")]
    values = with_piece(sentencepiece, "<|tool_response>", TokenType.USER_DEFINED)
    checkpoint = open_with(**values | {"model": "gemma4", "merges": [" ".join(merge) for merge in merges]})
    tokenizer = checkpoint.load_tokenizer()
    original = GemmaTokenizer({piece: token for token, piece in enumerate(values["tokens"])}, merges)
    for text in random_texts(seed=4):
        assert tokenizer.encode(text) == [1, *original.encode(text, add_special_tokens=False)]
        assert tokenizer.decode(tokenizer.encode(text + "<|tool_response>"), skip_special_tokens=True) == text
    assert end_of_sequence_ids(checkpoint, None) == {2, len(values["tokens"]) - 1}


def with_piece(values, piece, token_type):
    """Replaces the last token."""
    return values | {
        "tokens": [*values["tokens"][:-1], piece],
        "token_type": [*values["token_type"][:-1], token_type.value],
    }


def test_gemma3s_runs_of_spaces_are_spelt_as_in_its_original(open_with, sentencepiece):
    values = with_piece(sentencepiece, "    ", TokenType.USER_DEFINED)
    tokenizer = open_with(add_space_prefix=False, **values).load_tokenizer()
    assert tokenizer.tokenize("a     b") == ["a", "▁▁▁▁", "▁b"]
    assert tokenizer.decode(tokenizer.encode("a     b"), skip_special_tokens=True) == "a     b"
    run = len(values["tokens"]) - 1
    assert llguidance.hf.from_tokenizer(tokenizer).decode_bytes([run]) == b"    "


def test_phi3_starts_a_text_anew_after_a_marker(sentencepiece, tmp_path):
    values = with_piece(sentencepiece, "<|user|>", TokenType.CONTROL)
    metadata = {f"tokenizer.ggml.{key}": value for key, value in values.items()}
    path = str(write_file(tmp_path / "model.gguf", metadata, architecture="phi3"))
    tokenizer = build_tokenizer(read_header(path, *locate(path, None)).metadata)
    assert tokenizer.convert_ids_to_tokens(tokenizer.encode("<|user|>\na")) == ["<s>", "<|user|>", "▁a"]


def test_a_grammar_works_on_a_sentencepiece_vocabulary(make_llm, open_with, sentencepiece):
    llm = make_llm(open_with(**sentencepiece).name)
    params = SamplingParams(max_tokens=40, guided_decoding=GuidedDecodingParams(regex="the Tea is 寿司"))
    output = llm.generate("a", params).outputs[0]
    assert (output.text, output.finish_reason) == ("the Tea is 寿司", "stop")


def test_a_large_vocabulary_loads_from_the_file_alone(open_with):
    """Above 100,000 tokens, transformers looks a tokenizer's name up on the hub."""
    tokens = ["a", "b", "ab", *map(str, range(100_000))]
    tokenizer = open_with(tokens=tokens, merges=["a b"], pre="qwen2").load_tokenizer()
    assert tokenizer.encode("ab7") == [2, 10]


def test_added_tokens_are_whole_and_only_control_tokens_are_hidden(open_with):
    tokens = ["a", "b", "ab", "<|im_start|>", "<think>", "[PAD5]"]
    types = [TokenType.NORMAL] * 3 + [TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNUSED]
    values = {"tokens": tokens, "token_type": [each.value for each in types], "merges": ["a b"], "pre": "qwen2"}
    tokenizer = open_with(
        **values, add_bos_token=True, bos_token_id=3, add_eos_token=True, eos_token_id=3
    ).load_tokenizer()
    assert tokenizer.encode("ab<|im_start|>b<think>") == [3, 2, 3, 1, 4, 3]
    assert tokenizer.decode([2, 3, 4, 5], skip_special_tokens=True) == "ab<think>"


def test_a_text_ends_at_the_stated_tokens_and_at_control_tokens_that_are_spelt_so(open_with):
    tokens = ["a", "<stop>", "<eot>", "<eom>", "<|im_end|>", "<|im_start|>", "</s>"]
    types = [TokenType.NORMAL] + [TokenType.CONTROL] * 5 + [TokenType.NORMAL]
    ends = {"eos_token_id": 1, "eot_token_id": 2, "eom_token_id": 3}
    checkpoint = open_with(tokens=tokens, token_type=[each.value for each in types], **ends)
    assert end_of_sequence_ids(checkpoint, None) == {1, 2, 3, 4}


def test_the_end_of_a_message_does_not_end_an_answer_of_gpt_oss(open_with):
    tokens = ["<|return|>", "<|call|>", "<|end|>"]
    checkpoint = open_with(tokens=tokens, token_type=[TokenType.CONTROL.value] * 3, eos_token_id=0)
    assert end_of_sequence_ids(checkpoint, None) == {0, 1}


def test_the_files_advice_on_sampling_is_its_generation_config(open_with):
    checkpoint = open_with({"general.sampling.temp": 0.6, "general.sampling.top_k": 20}, eos_token_id=280)
    assert checkpoint.read_json("generation_config.json") == {"temperature": 0.6, "top_k": 20, "eos_token_id": [280]}


def test_the_files_own_chat_templates_apply_and_not_one_beside_it(random_model, open_with, tmp_path):
    messages = [{"role": "user", "content": "tea"}]
    folder = with_chat_template(copy_model(random_model, tmp_path / "model"))
    path = write_gguf(folder, folder / "model.gguf")
    with_chat_template(folder, "another model's")
    assert open_checkpoint(str(path)).load_tokenizer().apply_chat_template(messages, tokenize=False) == "[user] tea\n"

    templates = {"chat_template": CHATML, "chat_templates": ["tool_use"], "chat_template.tool_use": "{{ eos_token }}"}
    tokenizer = open_with(
        {f"tokenizer.{key}": value for key, value in templates.items()}, eos_token_id=0
    ).load_tokenizer()
    assert tokenizer.apply_chat_template(messages, tokenize=False) == "[user] tea\n"
    assert tokenizer.apply_chat_template(messages, tools=[{"name": "brew"}], tokenize=False) == "!"


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"pre": "viking"}, r"sets tokenizer\.ggml\.pre to viking.*--tokenizer"),
        ({"pre": None}, r"sets tokenizer\.ggml\.pre to nothing"),
        ({"model": "t5"}, r"sets tokenizer\.ggml\.model to t5"),
        ({"remove_extra_whitespaces": True}, "remove_extra_whitespaces"),
        ({"token_type": [1, 1]}, r"300 tokens, but 2 values under tokenizer\.ggml\.token_type"),
        ({"merges": ["no such"]}, "tokenizer in .* is damaged"),
        ({"add_bos_token": True}, "bos_token_id"),
    ],
)
def test_a_tokenizer_that_cannot_be_built_is_refused(open_with, values, message):
    with pytest.raises(CheckpointError, match=message):
        open_with(**values).load_tokenizer()


def test_the_original_tokenizer_stands_in_for_one_that_cannot_be_built(make_llm, random_model, open_with):
    llm = make_llm(open_with(pre="viking").name, tokenizer=random_model)
    assert llm.generate("the tea", SamplingParams(max_tokens=2)).finished
