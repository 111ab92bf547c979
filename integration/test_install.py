"""Installs the package as users do, and runs it outside the checkout. Dependencies come from this environment."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tiny_models import TARGET

ROOT = Path(__file__).parents[1]

pytestmark = pytest.mark.timeout(900)


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


@pytest.fixture
def source(tmp_path):
    """A repository of the working tree's files, without anything that was built."""
    copy = tmp_path / "source"
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).stdout.splitlines():
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    for command in "init", "add .", "-c user.name=test -c user.email=test@example.com commit -m test":
        run("git", *command.split(), cwd=copy)
    return copy


def install_and_generate(folder, requirement, **environment):
    """Returns what the command wrote to standard error."""
    run(sys.executable, "-m", "venv", "--without-pip", folder / "venv")
    python = folder / "venv/bin/python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", "--no-cache-dir", requirement,
        env=os.environ | environment)  # fmt: skip
    # A plain path lends the dependencies, but does not run the hook of this checkout's editable install.
    (next(folder.glob("venv/lib/*/site-packages")) / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    where = run(python, "-c", "import spec_exec.modes as modes; print(modes.__file__)", cwd=folder).stdout
    assert where.startswith(str(folder / "venv"))
    options = "--draft", TARGET, "--compare", "--dtype", "float32", "--max-tokens", "8"
    prompt = "write a note : quito rosa bell friday six white"
    result = run(folder / "venv/bin/spec-exec", "generate", TARGET, "--prompt", prompt, *options, cwd=folder)
    assert result.stdout == "this is about rosa and the bell .\n"
    return result.stderr


def test_a_wheel_built_from_the_sdist(source, tmp_path):
    run(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", source)
    assert "kernels: cpu" in install_and_generate(tmp_path, next(tmp_path.glob("dist/*-abi3-*.whl")))


@pytest.mark.slow
def test_an_install_from_git(source, tmp_path):
    assert "kernels: cpu" in install_and_generate(tmp_path, f"git+file://{source}")


def test_an_install_without_a_compiler(source, tmp_path):
    report = install_and_generate(tmp_path, source, CC="/no/such/compiler", CXX="/no/such/compiler")
    assert "kernels: reference" in report
    assert "The C++ kernels are not available" in report


def test_the_gpu_check_rehearses_offline_in_a_bare_checkout(source):
    tests = "test_the_noise_is_that_of_the_cpu or test_padding_changes_nothing"
    run("make", "gpu-check", "REHEARSE=1", f"PYTHON={sys.executable}", f"TESTS={tests}", cwd=source)
    report = json.loads((source / "build/gpu-check.json").read_text())
    assert (report["tests"]["passed"], report["tests"]["failed"]) == (2, [])
    assert report["goals"].pop("differing_logprobs")["value"] == 0
    assert all(goal["value"] > 0 for goal in report["goals"].values())
    assert not list(source.rglob("*.so"))
