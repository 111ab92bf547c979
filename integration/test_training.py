"""`spec-exec train` on the tiny target: what it learns, killed and resumed, and on two ranks."""

import json
import signal
import subprocess
import sys

import pytest
from huggingface_hub import ModelCard
from safetensors.torch import load_file
from torch.testing import assert_close

from spec_exec.training import train
from spec_exec.training.data.answers import read_answers

from records import write_records
from serving import wait_until
from tiny_models import TARGET

FLAGS = ["--steps", "96", "--anchors-per-step", "128", "--learning-rate", "0.01", "--num-threads", "1"]


@pytest.fixture
def arguments(tmp_path):
    dataset = write_records(tmp_path / "records.txt", 80)
    return lambda out: ["-m", "spec_exec.cli.main", "train", TARGET, "--out", out, "--dataset", dataset, *FLAGS]


def stop_once(arguments, condition, sent):
    with subprocess.Popen([sys.executable, *arguments], stderr=subprocess.PIPE, text=True) as process:
        wait_until(lambda: condition() or process.poll() is not None, 200)
        process.send_signal(sent)
        return process.communicate()[1], process.returncode


def test_a_short_run_learns_and_the_engine_agrees(tmp_path):
    dataset = write_records(tmp_path / "records.txt", 80)
    report = train(TARGET, tmp_path / "out", dataset=dataset, steps=96, anchors_per_step=128, learning_rate=0.01)
    assert report.curve[0].accept_length < 1.3
    assert report.accept_length > 1.7
    assert report.estimated_accept_length == pytest.approx(report.accept_length, rel=0.05)
    assert report.speeds.num_identical == report.speeds.num_prompts == report.num_held_out == 16
    assert "narrow" in report.findings()[-1]
    assert any("does not pay" in line for line in report.findings()) == (not report.pays)

    out = tmp_path / "out"
    names = {"README.md", "config.json", "curve.png", "model.safetensors", "report.json", "training"}
    assert {path.name for path in out.iterdir()} == names
    assert json.loads((out / "report.json").read_text())["format_version"] == 1
    assert "dspark" in ModelCard.load(out / "README.md").data.tags
    answers = read_answers(out / "training" / "answers")
    assert not {each.prompt for each in answers.held_out} & {each.prompt for each in answers.training}


def test_a_run_that_is_killed_ends_like_one_that_is_not(arguments, tmp_path):
    straight, killed = tmp_path / "straight", tmp_path / "killed"
    printed = subprocess.run([sys.executable, *arguments(straight)], check=True, capture_output=True, text=True).stdout
    assert "Accept length in the engine" in printed

    checkpoint = killed / "training" / "checkpoint.safetensors"
    assert stop_once(arguments(killed), lambda: any(killed.glob("training/answers/*.json")), signal.SIGKILL)[1] == -9
    notices, code = stop_once(arguments(killed), checkpoint.exists, signal.SIGINT)
    assert (code, "The same command goes on" in notices, "Traceback" in notices) == (130, True, False)
    saved_at = checkpoint.stat().st_mtime_ns
    assert stop_once(arguments(killed), lambda: checkpoint.stat().st_mtime_ns > saved_at, signal.SIGKILL)[1] == -9
    assert not (killed / "report.json").exists()
    subprocess.run([sys.executable, *arguments(killed)], check=True, capture_output=True)

    for name in "model.safetensors", "training/checkpoint.safetensors":
        assert_close(load_file(killed / name), load_file(straight / name), atol=0, rtol=0)


def test_two_gloo_ranks_train_one_drafter(arguments, tmp_path):
    """Two ranks see the answers that one does at twice the batch, so their losses are close to its losses."""
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    result = subprocess.run(
        [*torchrun, "--nproc-per-node=2", *arguments(tmp_path / "two")], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("Accept length in the engine") == 1
    subprocess.run([sys.executable, *arguments(tmp_path / "one"), "--anchors-per-step", "256"], check=True)

    two, one = (json.loads((tmp_path / name / "report.json").read_text()) for name in ("two", "one"))
    assert (two["num_answers"], two["num_held_out"]) == (64, 16)
    assert two["accept_length"] > 1.7
    losses = [[point["held_out_loss"] for point in report["curve"]] for report in (two, one)]
    assert losses[0] == pytest.approx(losses[1], rel=0.05)
