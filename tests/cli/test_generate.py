import io
import os
import pty
import re
import signal
import subprocess
import sys
from contextlib import suppress
from functools import partial

import pytest

from spec_exec.kernels import walks

from tiny_models import TARGET, copy_model

RECORD = "write a note : quito rosa bell friday six white"
COMMAND = [sys.executable, "-m", "spec_exec.cli.main", "generate"]


@pytest.fixture
def run(cli):
    return partial(cli, "generate")


@pytest.mark.parametrize("sampling", [[], ["--temperature", "1.5"]])
def test_compare(run, drafter, sampling):
    code, out, err = run(TARGET, "--draft", drafter, "--prompt", RECORD, "--compare", *sampling)
    assert code == 0
    assert sampling or out.startswith("this is about rosa and the bell .")
    assert "\x1b" not in out
    assert re.search(r"tokens/s; accept length \d\.\d\d .*kernels: cpu", err)
    assert re.search(r"Speed-up \d+\.\d\dx; the tokens are identical", err)


def test_compare_notices_a_broken_promise(run, random_model, monkeypatch):
    monkeypatch.setattr(walks, "count_matches", lambda drafts, tokens, num_drafts: num_drafts.clamp(min=0))
    config = random_model.parent / "sa.yaml"
    config.write_text("speculative_config: {decoding_type: SA, adaptive: false}")
    code, _, err = run(random_model, "--config", config, "--prompt", "the tea", "--compare")
    assert code == 1
    assert "no chat template" in err
    assert "the tokens DIFFER from token" in err


def test_flags_outrank_the_file(run, tmp_path, monkeypatch):
    config = tmp_path / "options.yaml"
    config.write_text(f"speculative_config:\n  speculative_model_dir: {TARGET}\n  max_draft_len: 6\n  adaptive: false")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(f"\ufeff{RECORD}".encode())))
    code, out, err = run(TARGET, "--config", config, "--max_draft_len", 2, "--max-tokens", 7, "--prompt", "-")
    assert (code, out) == (0, "this is about rosa and the bell\n")
    assert "overriding 6" in err
    assert "accept length 3.00 (4 of 4 drafts)" in err


@pytest.mark.parametrize(("args", "piped"), [([RECORD], "unread"), ([], RECORD), (["-"], RECORD)])
def test_the_prompt_is_an_argument_or_standard_input(run, monkeypatch, args, piped):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(piped.encode())))
    assert run(TARGET, *args, "--max-tokens", 4)[:2] == (0, "this is about rosa\n")


def test_without_a_prompt_it_does_not_wait_for_a_terminal(run, monkeypatch):
    monkeypatch.setattr(sys.stdin, "isatty", lambda: True)
    assert "There is no prompt" in run(TARGET)[0]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["./missing", "-p", "a"], "does not exist"),
        ([TARGET, "-p", ""], "empty"),
        ([TARGET, ""], "empty"),
        ([TARGET, "a", "-p", "b"], "two prompts"),
        ([TARGET, "-p", "bell " * 600], "max_seq_len"),
        ([TARGET, "-p", "a", "--temperature", "nan"], "finite"),
        ([TARGET, "-p", "a", "--compare"], "needs a drafter"),
        ([TARGET, "-p", "a", "--max-draft-len", "2"], "needs a drafter"),
        ([TARGET, "-p", "a", "--config", "missing.yaml"], "Cannot read missing.yaml"),
        ([TARGET, "-p", "a", "--chat-template-kwargs", "x=1"], "JSON object"),
    ],
)
def test_bad_input_is_one_line(run, args, message):
    code, out, _ = run(*args)
    assert re.fullmatch(f"error: .*{message}.*", code)
    assert out == ""


def test_on_a_terminal_drafts_are_green_and_ctrl_c_ends_cleanly(tmp_path):
    model = copy_model(TARGET, tmp_path / "model", max_position_embeddings=100_000)
    (model / "generation_config.json").write_text("{}")
    settings = model / "tokenizer_config.json"
    settings.write_text(settings.read_text().replace('"eos_token": "<|im_end|>",', ""))  # it never stops
    ours, theirs = pty.openpty()
    args = [*COMMAND, model, "--draft", model, "--prompt", RECORD, "--max-tokens", "90000"]
    as_in_a_shell = {  # a background job inherits an ignored SIGINT
        "env": os.environ | {"NO_COLOR": ""},
        "preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    }
    with subprocess.Popen(args, stdout=theirs, stderr=subprocess.PIPE, text=True, **as_in_a_shell) as process:
        try:
            os.close(theirs)
            shown = b""
            while b"\x1b[32m is\x1b[0m" not in shown:
                shown += os.read(ours, 4096)
            process.send_signal(signal.SIGINT)
            with suppress(OSError):  # a terminal keeps reading, until the other end closes
                while os.read(ours, 4096):
                    pass
            assert process.wait(30) == 130
        finally:
            process.kill()
            os.close(ours)
        assert "Traceback" not in process.stderr.read()
    assert shown.startswith(b"this\x1b[32m")


def test_the_first_lines_say_what_runs(run):
    code, _, err = run(TARGET, "--draft", "self", "--prompt", RECORD, "--compare")
    assert code == 0
    assert re.search(r"Running .*: bfloat16 weights .* a copy of the model .* int4 weights, and lookup beside it", err)
    assert "the tokens are identical" in err
    assert re.match(
        r"Loading .*\nRunning .* nothing drafts.* self .* lookup .* auto ", run(TARGET, "--prompt", RECORD)[2]
    )
    assert "--no-lookup needs a drafter" in run(TARGET, "--prompt", RECORD, "--no-lookup")[0]
