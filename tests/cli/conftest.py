import logging
import sys

import pytest

from spec_exec.cli.main import main


@pytest.fixture
def cli(monkeypatch, capsys):
    """Runs `spec-exec` in this process. Returns its exit code or message, its output and its notices."""

    def run(*args):
        monkeypatch.setattr(sys, "argv", ["spec-exec", *map(str, args)])
        with pytest.raises(SystemExit) as stopped:
            main()
        return stopped.value.code, *capsys.readouterr()

    yield run
    logging.getLogger("spec_exec").setLevel(logging.NOTSET)
