"""Models from the hub: one commit for all files, no failure taken for a missing file, and a cache that stands in."""

import json
import shutil
import time

import huggingface_hub
import pytest

from spec_exec import CheckpointError, SamplingParams
from spec_exec.checkpoints import hub as hub_module
from spec_exec.checkpoints.files import ModelFiles
from spec_exec.checkpoints.opening import open_checkpoint
from spec_exec.checkpoints.tokenizer import end_of_sequence_ids

import mock_hub
from mock_hub import HANG
from tiny_models import CHATML, DATA, byte_tokenizer, copy_model, with_chat_template, write_model

REPO = "someone/model"
EOS_IDS = {7, 11}


@pytest.fixture(scope="module")
def model(random_model, tmp_path_factory):
    folder = with_chat_template(copy_model(random_model, tmp_path_factory.mktemp("published") / "model"))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": sorted(EOS_IDS)}))
    return folder


@pytest.fixture
def hub(model, tmp_path, monkeypatch):
    monkeypatch.setattr(hub_module, "_PATIENCE_SECONDS", 0.2)
    with mock_hub.serving(tmp_path / "cache") as hub:
        hub.publish(REPO, model)
        yield hub


def start(name=REPO):
    """Reads all that start-up reads, and returns the end tokens and the chat template."""
    checkpoint = open_checkpoint(name)
    checkpoint.check_readable()
    assert checkpoint.has_tokenizer()
    template = checkpoint.load_tokenizer().chat_template
    assert checkpoint.tensors()
    return end_of_sequence_ids(checkpoint, None), template


def go_offline(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


def test_a_model_is_fetched_once_and_then_needs_one_request(hub):
    assert start() == (EOS_IDS, CHATML)
    hub.requests.clear()
    assert start() == (EOS_IDS, CHATML)
    assert hub.requests == [f"/api/models/{REPO}/revision/main"]


@pytest.mark.sampled(6)
@pytest.mark.parametrize("status", [403, 404, 429, 500, 503])
@pytest.mark.parametrize(
    "filename", ["generation_config.json", "tokenizer_config.json", "chat_template.jinja", "model.safetensors"]
)
def test_a_failed_request_is_not_a_missing_file(hub, filename, status):
    hub.failures[filename] = status
    with pytest.raises(CheckpointError, match=f"Cannot fetch {filename} of {REPO}.*HTTP {status}"):
        start()
    hub.failures.clear()
    assert start() == (EOS_IDS, CHATML)


def test_an_interrupted_update_leaves_the_older_commit_in_use(hub, model, tmp_path):
    assert start() == (EOS_IDS, CHATML)
    newer = copy_model(model, tmp_path / "newer")
    (newer / "generation_config.json").write_text(json.dumps({"eos_token_id": 3}))
    hub.publish(REPO, newer)
    hub.failures = {"model.safetensors": 503}
    with pytest.raises(CheckpointError, match="HTTP 503"):
        start()
    hub.failures = {"/": 503}
    assert start() == (EOS_IDS, CHATML)

    hub.failures = {}
    assert start() == ({3}, CHATML)
    hub.failures = {"/": 503}
    assert start() == ({3}, CHATML)


def test_a_misspelt_draft_word_is_offered_the_right_ones(hub, make_llm):
    with pytest.raises(CheckpointError, match=r"slef.*use one of self, lookup, auto"):
        make_llm(speculative_config={"speculative_model": "slef"})


def test_a_time_out_is_not_a_missing_file(hub, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_ETAG_TIMEOUT", 0.05)
    monkeypatch.setattr(huggingface_hub.file_download, "_ETAG_RETRY_TIMEOUT", 0.05)
    files = ModelFiles(REPO)
    hub.failures["generation_config.json"] = HANG
    with pytest.raises(CheckpointError, match=r"Cannot fetch generation_config\.json.*timed out"):
        files.find("generation_config.json")


@pytest.mark.parametrize(
    ("name", "revision", "failures", "message"),
    [
        (REPO, None, {"/resolve/": (401, "GatedRepo")}, "is gated.*hf auth login"),
        ("someone/mdoel", None, {}, "Check the spelling"),
        (REPO, "v2", {}, "no revision v2"),
        (REPO, None, {"/": 503}, "Cannot fetch the list of files.*HTTP 503"),
    ],
)
def test_the_hub_refuses(hub, make_llm, name, revision, failures, message):
    hub.failures = failures
    with pytest.raises(CheckpointError, match=message):
        make_llm(name, revision=revision)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("failure", [HANG, 403, 429, 503])
def test_the_cache_stands_in_for_a_hub_that_is_down(hub, caplog, failure):
    start()
    hub.failures["/"] = failure
    hub.requests.clear()
    began = time.monotonic()
    assert start() == (EOS_IDS, CHATML)
    assert time.monotonic() - began < 5
    assert len(hub.requests) == 1
    assert "is read from the local cache" in caplog.text


def test_the_cache_remembers_which_files_do_not_exist(hub, random_model, tmp_path, caplog):
    bare = copy_model(random_model, tmp_path / "bare")
    (bare / "generation_config.json").unlink()
    hub.publish(REPO, bare)
    assert start() == (set(), None)
    hub.failures["/"] = 503
    assert start() == (set(), None)
    assert "cannot say" not in caplog.text


def test_a_cache_that_cannot_say_whether_a_file_exists(hub, monkeypatch, caplog):
    start()
    ModelFiles(REPO).find("generation_config.json").unlink()
    hub.failures["/"] = 503
    doubt = f"cannot say whether {REPO} has a generation_config.json"
    with pytest.raises(CheckpointError, match=f"{doubt}.*HTTP 503.*HF_HUB_OFFLINE=1"):
        start()

    go_offline(monkeypatch)
    assert start() == (set(), CHATML)
    assert caplog.text.count(doubt) == 1


def test_uncached_weights_are_blamed_on_the_outage(hub):
    open_checkpoint(REPO)
    hub.failures["/"] = 429
    with pytest.raises(CheckpointError, match=r"model\.safetensors .* not in the local cache.*HTTP 429"):
        open_checkpoint(REPO).tensors()


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_branch_that_moves_during_start_up_is_not_followed(hub, make_llm, model, tmp_path, ranks):
    newer = write_model(tmp_path / "newer", seed=1, tokenizer=False)
    byte_tokenizer("some other words entirely " * 20).save_pretrained(newer)
    hub.after_listing = lambda: hub.publish(REPO, newer)
    options = {"dtype": "float32", "tensor_parallel_size": ranks}
    from_hub = make_llm(REPO, tokenizer=REPO, **options).generate("the café", SamplingParams(max_tokens=8))
    local = make_llm(model, dtype="float32").generate("the café", SamplingParams(max_tokens=8))

    assert from_hub.prompt_token_ids == local.prompt_token_ids
    assert from_hub.outputs[0].token_ids == local.outputs[0].token_ids
    assert len([path for path in hub.requests if path.startswith("/api/")]) == 1
    assert start() == (set(), None)  # the next start does follow it


def test_a_tokenizer_needs_no_config_beside_it(hub, make_llm, random_model, model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "tokenizer", ignore=shutil.ignore_patterns("config.json", "model.*"))
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates" / "tool_use.jinja").write_text("tools")
    hub.publish("someone/tokenizer", folder)
    for name in folder, "someone/tokenizer":
        templates = make_llm(random_model, tokenizer=name).tokenizer.chat_template
        assert templates == {"default": CHATML, "tool_use": "tools"}


def test_a_template_that_only_a_processor_reads(hub, model, tmp_path):
    folder = copy_model(model, tmp_path / "multimodal")
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": "the processor's"}))
    assert start(str(folder)) == (EOS_IDS, CHATML)

    (folder / "chat_template.jinja").unlink()
    hub.publish(REPO, folder)
    hub.failures["chat_template.json"] = 503
    with pytest.raises(CheckpointError, match=r"Cannot fetch chat_template\.json"):
        start()
    hub.failures.clear()
    assert start() == (EOS_IDS, "the processor's")


def test_quantisation_settings_in_their_own_file_are_never_lost(hub, tmp_path):
    hub.publish(REPO, copy_model(DATA / "quantised" / "modelopt-nvfp4", tmp_path / "nvfp4", quantization_config=None))
    hub.failures["hf_quant_config.json"] = 429
    with pytest.raises(CheckpointError, match=r"Cannot fetch hf_quant_config\.json.*HTTP 429"):
        open_checkpoint(REPO).check_readable()
    for failures in {}, {"/": 503}:
        hub.failures = failures
        assert open_checkpoint(REPO).quantisation() == "ModelOpt NVFP4"


@pytest.mark.parametrize("honours_ranges", [True, False])
def test_a_part_of_a_file_is_read_without_a_download(hub, model, honours_ranges):
    hub.honours_ranges = honours_ranges
    content = (model / "model.safetensors").read_bytes()
    files = ModelFiles(REPO)
    assert files.size("model.safetensors") == len(content)
    assert files.size("model.gguf") is None
    assert files.read_range("model.safetensors", 1000, 1500) == content[1000:1500]
    assert not (files.local_folder / "model.safetensors").exists()

    hub.failures["/resolve/"] = 503
    with pytest.raises(CheckpointError, match="HTTP 503"):
        files.read_range("model.safetensors", 0, 8)
