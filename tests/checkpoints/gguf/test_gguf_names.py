"""The names that lead to a GGUF model, in a folder and on the hub, and what is fetched for them."""

import shutil

import huggingface_hub
import pytest
import torch
from gguf import GGMLQuantizationType as Type

from spec_exec import CheckpointError, SamplingParams
from spec_exec.checkpoints.gguf import header
from spec_exec.checkpoints.opening import open_checkpoint
from spec_exec.checkpoints.weights import Weights

import mock_hub
from gguf_files import write_gguf
from tiny_models import write_model

REPO = "someone/model-GGUF"
SPLIT = "Q8_0/model-Q8_0-0000{}-of-00003.gguf"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("original"), hidden_size=64, intermediate_size=96)


@pytest.fixture(scope="module")
def published(original, tmp_path_factory):
    """A repository as people publish them. Each model's context length tells which it is."""
    folder = tmp_path_factory.mktemp("published")
    for length, name in enumerate(
        ["model-Q4_K_M", "model-UD-Q4_K_XL", "model.q4_0", "model-Q4_0_8_8", "model-bf16"], 101
    ):
        write_gguf(original, folder / f"{name}.gguf", Type.Q4_0, metadata={"llama.context_length": length})
    write_gguf(original, folder / "Q8_0" / "model-Q8_0.gguf", Type.Q8_0, split_max_tensors=8)

    def store_as_iq4_nl(tensors):
        tensors["output.weight"] = tensors["output.weight"][0], Type.IQ4_NL

    write_gguf(original, folder / "model-IQ4_NL.gguf", Type.Q4_0, edit=store_as_iq4_nl)
    (folder / "mmproj-model-bf16.gguf").write_bytes(b"not a language model")
    shutil.copy(original / "config.json", folder)
    return folder


@pytest.fixture
def hub(published, tmp_path):
    with mock_hub.serving(tmp_path / "cache") as hub:
        hub.publish(REPO, published)
        yield hub


def length_of(name, revision=None):
    return open_checkpoint(str(name), revision).config["max_position_embeddings"]


def downloaded(tmp_path):
    return sorted(path.name for path in (tmp_path / "cache").glob("*/snapshots/**/*.gguf"))


@pytest.mark.parametrize(
    ("ending", "length"),
    [
        (":Q4_K_M", 101),
        (":q4_k_m", 101),
        (":UD-Q4_K_XL", 102),
        (":Q4_K_XL", 102),
        (":Q4_0", 103),
        (":BF16", 105),
        (":Q8_0", 512),
        ("/model.q4_0.gguf", 103),
        ("/Q8_0", 512),
        (f"/{SPLIT.format(2)}", 512),
    ],
)
def test_a_name_picks_one_model_in_a_folder(published, ending, length):
    assert length_of(f"{published}{ending}") == length


@pytest.mark.parametrize(
    ("ending", "message"),
    [
        ("", "holds 7 GGUF models.*:TAG, where TAG is one of BF16, IQ4_NL, Q4_0, Q4_0_8_8, Q4_K_M, Q8_0, UD-Q4_K_XL"),
        (":Q4_K", "no GGUF model with the tag Q4_K.*Q4_K_M"),
        (":F16", "no GGUF model with the tag F16"),
        ("/other.gguf", "other.gguf does not exist"),
        ("/missing:Q4_0", "missing does not exist"),
    ],
)
def test_a_name_that_picks_no_single_model_says_what_would(published, ending, message):
    with pytest.raises(CheckpointError, match=message):
        open_checkpoint(f"{published}{ending}")


def test_a_file_is_known_by_its_start_if_it_has_no_suffix(published, tmp_path):
    assert length_of(shutil.copy(published / "model-Q4_K_M.gguf", tmp_path / "sha256-0123")) == 101


def test_safetensors_outrank_a_gguf_file_beside_them_unless_that_is_named(original, published, tmp_path):
    folder = shutil.copytree(original, tmp_path / "both")
    shutil.copy(published / "model-Q4_K_M.gguf", folder)
    assert (length_of(folder), length_of(f"{folder}:Q4_K_M")) == (512, 101)


@pytest.mark.parametrize("splitting", [{"split_max_tensors": 8}, {"split_max_size": 30000, "small_first_shard": True}])
def test_split_files_hold_what_the_whole_does(original, tmp_path, splitting):
    whole = Weights(open_checkpoint(str(write_gguf(original, tmp_path / "whole.gguf", Type.Q8_0))))
    write_gguf(original, tmp_path / "split" / "model.gguf", Type.Q8_0, **splitting)
    checkpoint = open_checkpoint(str(tmp_path / "split"))
    split = Weights(checkpoint)
    assert len(checkpoint.weight_files()) >= 3
    assert split.stored_keys() == whole.stored_keys()
    assert all(torch.equal(split.read_any(name), whole.read_any(name)) for name in whole.stored_keys())


def test_a_missing_or_renamed_part_is_reported(published, tmp_path):
    shutil.copytree(published / "Q8_0", tmp_path / "Q8_0")
    (tmp_path / SPLIT.format(3)).unlink()
    with pytest.raises(CheckpointError, match=r"has no model-Q8_0-00003-of-00003\.gguf.*every part"):
        open_checkpoint(str(tmp_path / "Q8_0"))
    with pytest.raises(CheckpointError, match="is split into 3 files, but its name implies 1"):
        open_checkpoint(str((tmp_path / SPLIT.format(1)).rename(tmp_path / "model.gguf")))


def test_a_tag_on_the_hub_downloads_only_its_parts_and_then_runs_offline(hub, make_llm, tmp_path, monkeypatch):
    def answer():
        return make_llm(f"{REPO}:Q8_0").generate("the tea", SamplingParams(max_tokens=8)).outputs[0].token_ids

    expected = answer()
    assert downloaded(tmp_path) == [f"model-Q8_0-0000{part}-of-00003.gguf" for part in (1, 2, 3)]
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    hub.requests.clear()
    assert answer() == expected
    assert hub.requests == []


def test_a_tag_that_is_not_cached_is_blamed_on_the_outage(hub):
    open_checkpoint(f"{REPO}:Q4_0").weight_files()
    hub.failures["/"] = 503
    with pytest.raises(CheckpointError, match=r"tag Q8_0 of .* is not in the local cache, and the hub failed"):
        open_checkpoint(f"{REPO}:Q8_0")


@pytest.mark.parametrize("honours_ranges", [True, False])
def test_opening_a_model_on_the_hub_fetches_only_its_header(hub, published, tmp_path, monkeypatch, honours_ranges):
    hub.honours_ranges = honours_ranges
    monkeypatch.setattr(header, "_FIRST_FETCH", 1000)  # so that the header takes several requests
    checkpoint = open_checkpoint(f"{REPO}/model.q4_0.gguf")
    assert checkpoint.config == open_checkpoint(f"{published}:Q4_0").config
    assert checkpoint.load_tokenizer().eos_token == "<eos>"
    assert downloaded(tmp_path) == []


def test_an_unreadable_type_is_refused_before_its_download(hub, tmp_path):
    with pytest.raises(CheckpointError, match=r"output\.weight in the GGUF type IQ4_NL.*such as its Q4_K_M"):
        open_checkpoint(f"{REPO}:IQ4_NL")
    assert downloaded(tmp_path) == []


def test_a_repository_of_one_model_needs_no_tag_and_has_revisions(hub, published):
    hub.publish(REPO, published / "Q8_0", branch="small")
    assert length_of(REPO, "small") == 512
    with pytest.raises(CheckpointError, match=f"Name one as {REPO}:TAG"):
        open_checkpoint(REPO)


@pytest.mark.parametrize("status", [403, 503])
def test_a_failure_of_the_hub_is_not_taken_for_a_missing_or_damaged_file(hub, status):
    hub.failures["Q4_K_M.gguf"] = status
    with pytest.raises(CheckpointError, match=rf"Cannot fetch model-Q4_K_M\.gguf.*HTTP {status}"):
        open_checkpoint(f"{REPO}:Q4_K_M")
