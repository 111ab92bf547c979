"""Whole runs on the tiny target: what they learn, how they resume, and what they refuse."""

import json
import logging
import shutil
from collections import namedtuple

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from spec_exec import CheckpointError, ConfigError, InsufficientMemoryError, host
from spec_exec.errors import StorageError, TrainingError
from spec_exec.training import budget, verdict
from spec_exec.training.data.answers import AnswerWriter, read_answers
from spec_exec.training.data.teacher import Teacher
from spec_exec.training.folder import RunFolder
from spec_exec.training.report import Speeds
from spec_exec.training.trainer import Trainer

from records import write_records
from tiny_models import DATA, TARGET, copy_model


@pytest.fixture
def no_verdict(monkeypatch):
    """For the tests that look only at training."""
    monkeypatch.setattr(verdict, "measure_acceptance", lambda *_: verdict.Acceptance(1, []))
    speeds = Speeds(plain=1, lookup=1, drafter=1, num_prompts=0, num_identical=0)
    monkeypatch.setattr(verdict, "measure_speeds", lambda *_: speeds)


def interrupt(monkeypatch, cls, name, after):
    original, calls = getattr(cls, name), []

    def counted(*args):
        calls.append(args)
        if len(calls) == after + 1:
            raise KeyboardInterrupt
        return original(*args)

    monkeypatch.setattr(cls, name, counted)
    return calls


def checkpoint(folder):
    return load_file(folder / "training" / "checkpoint.safetensors")


def test_init_starts_at_the_drafters_accept_length_and_never_exports_a_worse_one(run):
    report = run(init=DATA / "dspark-speculators", learning_rate=0.5)
    assert report.curve[-1].accept_length < 3 < report.curve[0].accept_length
    assert report.best_step == 0
    assert report.accept_length == pytest.approx(report.curve[0].accept_length, rel=0.05)


@pytest.mark.usefixtures("no_verdict")
def test_interruptions_a_small_cache_and_kept_answers_change_no_weight(run, tmp_path, monkeypatch):
    straight = run("straight")
    expected = checkpoint(tmp_path / "straight")

    shards = interrupt(monkeypatch, AnswerWriter, "_finish_shard", after=1)
    steps = interrupt(monkeypatch, Trainer, "_step", after=2)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            run("resumed", cache_gb=0.0004)
    cached = list((tmp_path / "resumed" / "training" / "states").iterdir())
    assert 0 < len(cached) < 10
    resumed = run("resumed", cache_gb=0.0004)
    assert (len(shards), len(steps)) == (3 + 1, 4 + 1)  # nothing but what was interrupted is done twice
    assert_close(checkpoint(tmp_path / "resumed"), expected, atol=0, rtol=0)
    assert [point.held_out_loss for point in resumed.curve] == [point.held_out_loss for point in straight.curve]

    monkeypatch.delattr(AnswerWriter, "write")
    run("again", answers_from=tmp_path / "straight")
    assert_close(checkpoint(tmp_path / "again"), expected, atol=0, rtol=0)


@pytest.mark.usefixtures("no_verdict")
def test_the_minutes_are_divided_and_carry_over_an_interruption(run, tmp_path, monkeypatch):
    """On this clock, queuing a shard takes 50 seconds, and a step 20."""
    now = [0]
    monkeypatch.setattr(budget, "time", namedtuple("Clock", "monotonic")(lambda: now[0]))
    for cls, name, seconds in (AnswerWriter, "_start_shard", 50), (Trainer, "_step", 20):
        original = getattr(cls, name)
        monkeypatch.setattr(cls, name, lambda *args, do=original, s=seconds: now.append(now.pop() + s) or do(*args))
    interrupt(monkeypatch, Trainer, "_step", after=9)

    options = {"dataset": write_records(tmp_path / "many.txt", 999), "minutes": 10, "steps": None, "max_tokens": 24}
    with pytest.raises(KeyboardInterrupt):
        run(**options)
    now[0] += 9999
    report = run(**options)
    assert (report.num_held_out, report.num_answers) == (48, 3 * 16)
    assert 9 <= report.minutes <= 10
    assert report.curve[-1].step == 18


@pytest.mark.usefixtures("no_verdict")
def test_a_loss_that_is_not_finite_stops_the_run_and_keeps_the_best(run, tmp_path, monkeypatch):
    step = Trainer._step

    def poisoned(trainer, *args):
        if trainer.progress.step == 2:
            trainer.drafter.norm.weight.data[0] = torch.nan
        return step(trainer, *args)

    monkeypatch.setattr(Trainer, "_step", poisoned)
    with pytest.raises(TrainingError, match=r"no longer finite, at step 2.*--learning-rate"):
        run()
    assert all(tensor.isfinite().all() for tensor in load_file(tmp_path / "out" / "model.safetensors").values())
    monkeypatch.setattr(Trainer, "_step", step)
    assert run(learning_rate=1e-3).curve[-1].step == 4


@pytest.mark.usefixtures("no_verdict")
def test_without_a_dataset_the_target_writes_its_prompts(run, tmp_path):
    report = run(dataset=None, num_prompts=40)
    prompts = {answer.prompt for answer in read_answers(tmp_path / "out" / "training" / "answers").training}
    assert len(prompts) > 20
    assert all(prompt[:2] == (252, 29) and prompt[-3:] == (253, 252, 97) for prompt in prompts)  # a user's whole turn
    assert report.data == "prompts that the target wrote"


@pytest.fixture
def no_loading(monkeypatch):
    monkeypatch.setattr(Teacher, "_open", lambda _: pytest.fail("the target was loaded"))


@pytest.mark.usefixtures("no_loading")
@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"num_prompts": 19}, ConfigError, "too little data: 19 distinct"),
        ({"dataset": "missing.txt"}, ConfigError, "Cannot read missing.txt"),
        ({"init": DATA / "eagle3-deepspec"}, CheckpointError, "not DSpark or DFlash"),
        ({"init": DATA / "dspark-deepspec", "num_layers": 1}, ConfigError, "num_layers: the drafter given as init"),
        ({"draft_vocab_size": 257}, ConfigError, "only 256 tokens"),
        ({"answers_from": DATA}, ConfigError, "not the folder of a run"),
        ({"cache_gb": 1e9}, ConfigError, "cache_gb: only"),
        ({"llm_options": {"tensor_parallel_size": 2}}, ConfigError, "use torchrun"),
        ({"minutes": 0}, ConfigError, "minutes"),
    ],
)
def test_what_can_be_known_is_refused_before_loading(run, tmp_path, options, error, message):
    with pytest.raises(error, match=message):
        run(**options)
    assert not (tmp_path / "out").exists()


@pytest.mark.usefixtures("no_loading")
def test_too_little_memory_or_disk_and_no_template_are_refused_before_loading(run, tmp_path, monkeypatch):
    bare = copy_model(TARGET, tmp_path / "bare")
    config = bare / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"chat_template": None}))
    with pytest.raises(ConfigError, match=r"cannot write its own prompts. Give --dataset"):
        run(target=bare, dataset=None)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(1000))
    with pytest.raises(StorageError, match=r"checkpoints need .* of disk"):
        run()
    monkeypatch.setattr(host, "available_memory", lambda: 1 << 20)
    with pytest.raises(InsufficientMemoryError, match="Lower --anchors-per-step"):
        run()


@pytest.mark.usefixtures("no_verdict")
def test_a_folder_that_holds_something_else_is_left_alone(run, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "config.json").write_text("mine")
    for name in "mine", "mine/config.json":
        with pytest.raises(ConfigError, match="holds something other"):
            run(name)
    assert [path.read_text() for path in (tmp_path / "mine").iterdir()] == ["mine"]

    run(steps=1)
    with pytest.raises(ConfigError, match="whose seed was 0, and not 1"):
        run(seed=1)
    with pytest.raises(ConfigError, match="another model, whose quantization was None"):
        run("other", answers_from=tmp_path / "out", llm_options={"quantization": "int8"})
    with RunFolder(tmp_path / "out").claimed({}), pytest.raises(ConfigError, match="Another run is using"):
        run()

    (tmp_path / "out" / "training" / "checkpoint.safetensors").write_bytes(b"torn")
    with pytest.raises(StorageError, match=r"checkpoint.safetensors is damaged"):
        run()
    (tmp_path / "out" / "training" / "settings.json").write_text('{"format_version": 2}')
    with pytest.raises(StorageError, match="format version 2"):
        run()


@pytest.mark.usefixtures("no_verdict")
def test_prompts_that_are_all_too_long_leave_too_little_data(run, caplog):
    with caplog.at_level(logging.WARNING), pytest.raises(ConfigError, match="too little data"):
        run(llm_options={"max_seq_len": 24})
    assert caplog.text.count("Raise --max-seq-len") == 1
    assert run(steps=1).num_answers == 24  # the advice can be followed in the same folder


@pytest.mark.usefixtures("no_verdict")
def test_a_run_that_made_nothing_does_not_hold_its_folder_to_its_settings(run, tmp_path):
    for out, options in ("first", {}), ("second", {"answers_from": tmp_path / "first"}):
        with pytest.raises(ConfigError, match="supports 512 positions, not 513; lower it"):
            run(out, llm_options={"max_seq_len": 513}, **options)
        assert run(out, steps=1, **options).num_answers == 24


@pytest.mark.usefixtures("no_verdict")
def test_a_budget_that_ran_out_can_be_raised(run, tmp_path):
    options = {"dataset": write_records(tmp_path / "many.txt", 100), "max_tokens": 40}
    with pytest.raises(ConfigError, match="ran out before the first step"):
        run(minutes=1e-6, steps=None, **options)
    assert run(steps=1, **options).num_answers == 80


@pytest.mark.usefixtures("no_verdict")
def test_a_finished_run_can_be_extended_and_keeps_an_edited_card(run, tmp_path):
    report = run(steps=2, llm_options={"quantization": "int8"})
    card, weights = tmp_path / "out" / "README.md", tmp_path / "out" / "model.safetensors"
    assert f"serve {TARGET} --quantization int8 --draft out" in card.read_text()
    assert weights.stat().st_mode == card.stat().st_mode
    assert report.serve_command("a b").endswith("--draft 'a b'")

    card.write_text("mine\n" + card.read_text())
    report = run(steps=6, llm_options={"quantization": "int8"})
    assert [point.step for point in report.curve] == list(range(7))
    assert card.read_text().startswith("mine")
