import subprocess
import sys

import pytest

from tiny_models import TARGET


@pytest.mark.parametrize(
    "command", [[], ["generate"], ["chat"], ["batch"], ["inspect"], ["serve"], ["bench"], ["train"]]
)
def test_short_help(cli, command):
    code, out, _ = cli(*command, "-h")
    assert code == 0
    assert "Usage: " in out


def test_commands_say_something_before_they_import_torch(tmp_path):
    (tmp_path / "in.txt").write_text("hello")
    model = str(TARGET)
    commands = [
        ["generate", model, "hello"],
        ["chat", model],
        ["batch", "in.txt", "out.jsonl", "--model", model],
        ["inspect", model],
        ["bench", model],
        ["train", model, "--out", "out"],
        ["serve", model],
        ["serve", model, "--dry-run"],
    ]
    code = f"""
import contextlib, sys
sys.modules["torch"] = sys.modules["transformers"] = None  # so that importing either fails
from spec_exec.cli.main import app
for command in {commands!r}:
    with contextlib.suppress(ImportError):
        app(command)
"""
    result = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0
    assert result.stderr.count(f" {model}...\n") == len(commands)
