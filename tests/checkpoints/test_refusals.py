"""A checkpoint that cannot be used gets one message with the cause, as early as it can be known."""

import json

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file, save_file

from spec_exec import CheckpointError, InsufficientMemoryError, host

from tiny_models import TARGET, byte_tokenizer, copy_model, write_model


@pytest.mark.usefixtures("no_weights_fetched")
@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quantization_config": {"quant_method": "awq", "bits": 4}}, "quantised format awq"),
        ({"quantization_config": {"quant_method": "compressed-tensors"}}, "quantised format compressed-tensors"),
        ({"quantization": {"group_size": 64, "bits": 4}}, "quantised format MLX"),
        ({"model_type": "bert", "architectures": ["BertForMaskedLM"]}, "BertForMaskedLM"),
        ({"architectures": ["LlamaForTokenClassification"]}, "LlamaForTokenClassification"),
        ({"hidden_act": "gelu"}, "hidden_act is gelu"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "dynamic"),
        ({"hidden_size": "wide"}, "hidden_size"),
    ],
)
@pytest.mark.parametrize("role", ["target", "drafter"])
def test_a_config_is_refused_before_any_weights(make_llm, tmp_path, random_model, config, message, role):
    bad = copy_model(random_model, tmp_path / "bad", **config)
    target, drafter = (bad, random_model) if role == "target" else (random_model, bad)
    with pytest.raises(CheckpointError, match=message):
        make_llm(target, speculative_config={"speculative_model": drafter})


@pytest.mark.usefixtures("no_weights_fetched")
def test_a_different_tokenizer_is_refused(make_llm, tmp_path, random_model):
    other = copy_model(random_model, tmp_path / "other")
    byte_tokenizer("some other words entirely " * 20).save_pretrained(other)
    for options in {}, {"skip_tokenizer_init": True}:
        with pytest.raises(CheckpointError, match=r"different tokenizer.*id 256"):
            make_llm(random_model, speculative_config={"speculative_model": other}, **options)


@pytest.mark.usefixtures("no_weights_fetched")
def test_too_little_memory(make_llm, monkeypatch):
    monkeypatch.setattr(host, "available_memory", lambda: 500_000)
    with pytest.raises(InsufficientMemoryError, match=r"need 0.8 MB, and only 0.5 MB"):
        make_llm()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-100]), "truncated"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"), "truncated"),
        (lambda path: path.rename(path.with_name("pytorch_model.bin")), "pytorch_model.bin is damaged"),
        (lambda path: path.with_name("config.json").write_text('{"a": '), "Cannot read .*config.json"),
        (lambda path: path.with_name("config.json").unlink(), "has no config.json"),
        (lambda path: path.with_name("tokenizer.json").unlink(), "has no tokenizer"),
        (lambda path: path.with_name("tokenizer.json").write_text("{"), "Cannot load the tokenizer"),
        (
            lambda path: path.with_name("hf_quant_config.json").write_text('{"quantization": {"quant_algo": "INT8"}}'),
            "ModelOpt INT8",
        ),
        (lambda path: save_file(load_file(path) | {"fc.weight": torch.ones(2)}, path), r"not explain \(fc.weight\)"),
        (lambda path: save_file(load_file(path) | {"model.norm.weight": torch.ones(2)}, path), r"\[2\].*\[64\]"),
        (lambda path: save_file({"model.embed_tokens.weight": torch.ones(2).char()}, path), "quantised format int8"),
        (lambda path: save_file({}, path), "lacks the tensor embed_tokens.weight"),
    ],
)
def test_damaged_files(make_llm, tmp_path, damage, message):
    folder = copy_model(TARGET, tmp_path / "model")
    damage(folder / "model.safetensors")
    with pytest.raises(CheckpointError, match=message):
        make_llm(folder)


def test_a_missing_shard_is_named(make_llm, tmp_path):
    shard = sorted(write_model(tmp_path, shard="20KB").glob("*.safetensors"))[1]
    shard.unlink()
    with pytest.raises(CheckpointError, match=shard.name):
        make_llm(tmp_path)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("./no/such/folder", "does not exist"),
        ("model.Q4_K_M.gguf", "GGUF"),
        ("someone/uncached", "HF_HUB_OFFLINE is set"),
        ("not a name", "neither a folder nor a model"),
        (TARGET / "config.json", "is a file"),
    ],
)
def test_a_name_that_leads_nowhere(make_llm, name, message):
    with pytest.raises(CheckpointError, match=message):
        make_llm(name)


def test_revisions_are_found_offline_in_the_hub_cache(make_llm, monkeypatch, tmp_path):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    repo = tmp_path / "models--someone--model"
    (repo / "refs").mkdir(parents=True)
    for branch, commit, length in ("main", "a" * 40, 512), ("short", "b" * 40, 128):
        (repo / "refs" / branch).write_text(commit)
        copy_model(TARGET, repo / "snapshots" / commit, max_position_embeddings=length)
    assert make_llm("someone/model").args.max_seq_len == 512
    assert make_llm("someone/model", revision="short").args.max_seq_len == 128


def test_code_in_a_checkpoint_is_never_run(make_llm, tmp_path):
    folder = copy_model(TARGET, tmp_path / "model", auto_map={"AutoConfig": "custom.Config"})
    (folder / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    settings = folder / "tokenizer_config.json"
    settings.write_text(
        json.dumps(json.loads(settings.read_text()) | {"auto_map": {"AutoTokenizer": ["custom.T"] * 2}})
    )
    assert make_llm(folder, trust_remote_code=True).generate([1, 2, 3]).finished
    assert not (tmp_path / "ran").exists()


class Payload:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return open, (str(self.marker), "w")


def test_a_pickle_is_read_for_its_tensors_only(make_llm, plain, tmp_path):
    folder = copy_model(TARGET, tmp_path / "model")
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    torch.save(tensors, folder / "pytorch_model.bin")
    assert make_llm(folder).generate([1, 2]).outputs[0].token_ids == plain.generate([1, 2]).outputs[0].token_ids
    torch.save(tensors | {"extra": Payload(tmp_path / "ran")}, folder / "pytorch_model.bin")
    with pytest.raises(CheckpointError, match="never unpickled"):
        make_llm(folder)
    assert not (tmp_path / "ran").exists()
