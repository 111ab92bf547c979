import io
import os
import pty
import select
import signal
import subprocess
import sys

import pytest

from spec_exec import LLM, ConfigError
from spec_exec.cli.chat_history import History
from spec_exec.cli.terminal import escape_controls

from tiny_models import TARGET, copy_model, with_chat_template, write_model

RECORD = "write a note : quito rosa bell friday six white"


@pytest.fixture
def chat(cli, monkeypatch):
    """Pipes messages into `spec-exec chat`."""

    def run(messages, *args):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("\r\n".join(messages).encode("utf-8-sig"))))
        return cli("chat", *args)

    return run


@pytest.fixture
def prompts(monkeypatch):
    """The token ids of each prompt that is sent."""
    sent = []
    generate_async = LLM.generate_async

    def spy(llm, prompt, *args, **options):
        sent.append(prompt["prompt_token_ids"])
        return generate_async(llm, prompt, *args, **options)

    monkeypatch.setattr(LLM, "generate_async", spy)
    return sent


def test_each_prompt_has_the_system_message_and_the_history(chat, prompts, plain):
    messages = [RECORD, "", "rosa", "/clear", "bell", "/exit", "unread"]
    code, out, err = chat(messages, TARGET, "--system", "white", "--max-tokens", 4, "--draft", "lookup")
    assert code == 0
    first_reply = out.split("\n")[0]
    conversations = [
        [("system", "white"), ("user", RECORD)],
        [("system", "white"), ("user", RECORD), ("assistant", first_reply), ("user", "rosa")],
        [("system", "white"), ("user", "bell")],
    ]
    expected = [plain.chat_prompt([{"role": role, "content": text} for role, text in each]) for each in conversations]
    assert prompts == [prompt["prompt_token_ids"] for prompt in expected]
    assert "cut short at --max-tokens" in err


def test_a_history_that_outgrows_the_context_is_cut_and_that_is_said(chat, prompts):
    code, out, err = chat([RECORD] * 6, TARGET, "--max-seq-len", 64, "--max-tokens", 5)
    assert code == 0
    assert len(out.splitlines()) == 6
    assert max(map(len, prompts)) <= 64 - 5
    assert "The context of 64 tokens is filling up: the oldest 2 turns are forgotten" in err


def test_old_turns_go_in_bulk_and_a_refused_message_costs_none():
    def encode(messages):
        return [ord(letter) for message in messages for letter in message.text]

    history = History(encode, system="S", max_seq_len=20, max_tokens=None)
    for letter in "abcdefg":
        prompt = history.prompt_for(letter)
        assert prompt.num_forgotten == 0
        history.record(prompt, letter.upper())
    with pytest.raises(ConfigError, match="takes 20 tokens, and the context holds 20"):
        history.prompt_for("x" * 19)
    assert bytes(history.prompt_for("x" * 18).token_ids) == b"S" + b"x" * 18

    prompt = history.prompt_for("h")
    assert (bytes(prompt.token_ids), prompt.num_forgotten) == (b"SeEfFgGh", 4)
    history.record(prompt, "H")
    assert bytes(history.prompt_for("i").token_ids) == b"SeEfFgGhHi"


def test_a_model_without_a_template_is_refused(chat, random_model):
    assert "has no chat template" in chat(["hello"], random_model)[0]


def test_control_characters_are_spelt_out():
    assert escape_controls("\x1b]0;a\x07 \x9b2J\b\r\n\té") == "\\x1b]0;a\\x07 \\x9b2J\\x08\n\té"


def test_a_reply_cannot_control_the_terminal(chat, cli, tmp_path, monkeypatch):
    model = write_model(tmp_path)
    with_chat_template(model)
    flags = [model, "--temperature", 100, "--seed", 1, "--max-tokens", 100]  # any byte is likely
    piped = cli("generate", *flags, "hello")[1]
    assert escape_controls(piped) != piped
    assert chat(["hello"], *flags)[1] == escape_controls(piped)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert cli("generate", *flags, "hello")[1] == escape_controls(piped)


@pytest.mark.slow
def test_at_a_terminal_ctrl_c_stops_a_reply_and_ctrl_d_leaves(tmp_path):
    model = copy_model(TARGET, tmp_path / "model", max_position_embeddings=100_000)
    (model / "generation_config.json").write_text("{}")
    settings = model / "tokenizer_config.json"
    settings.write_text(settings.read_text().replace('"eos_token": "<|im_end|>",', ""))  # it never stops
    ours, theirs = pty.openpty()

    def read_until(expected):
        shown = b""
        while expected not in shown:
            assert select.select([ours], [], [], 100)[0], shown
            shown += os.read(ours, 1)
        assert b"Traceback" not in shown

    with subprocess.Popen(
        [sys.executable, "-m", "spec_exec", "chat", model, "--draft", model],
        stdin=theirs,
        stdout=theirs,
        stderr=theirs,
        env=os.environ | {"NO_COLOR": ""},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits it as ignored
    ) as process:
        try:
            os.close(theirs)
            for _ in range(2):
                read_until(b"> ")
                os.write(ours, f"{RECORD}\n".encode())
                read_until(b"\x1b[32m")
                process.send_signal(signal.SIGINT)
                read_until(b"[stopped]")
            read_until(b"> ")
            os.write(ours, b"\x04")
            assert process.wait(60) == 0
        finally:
            process.kill()
            os.close(ours)
