"""The shape of the package: imports point one way, and importing costs only what is needed."""

import ast
import subprocess
import sys
from pathlib import Path

from tiny_models import TARGET

ROOT = Path(__file__).parents[1]
LAYERS = [
    *("arithmetic", "errors", "host", "config", "distributed", "kernels", "checkpoints", "models", "samplers", "modes"),
    *("executor", "prompts", "outputs", "llm", "llmapi", "__init__", "serve", "bench", "cli"),
]
MODE_INTERFACE = {"spec_exec.modes", "spec_exec.modes.registry"}


def imports():
    """(layer of the importing file, imported module), for every import of spec_exec by itself."""
    for path in (path for folder in ("spec_exec", "samplers", "modes") for path in (ROOT / folder).rglob("*.py")):
        layer = next(part for part in path.relative_to(ROOT).with_suffix("").parts if part != "spec_exec")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module == "spec_exec":
                yield from (
                    (layer, f"spec_exec.{name.name if name.name.islower() else 'llmapi'}") for name in node.names
                )
            elif isinstance(node, ast.ImportFrom) and node.module.startswith("spec_exec."):
                yield layer, node.module
            elif isinstance(node, ast.Import):
                yield from ((layer, name.name) for name in node.names if name.name.startswith("spec_exec."))


def test_imports_point_one_way():
    found = set(imports())
    assert len(found) > 50
    assert [(layer, name) for layer, name in found if LAYERS.index(name.split(".")[1]) > LAYERS.index(layer)] == []


def test_only_modes_know_a_mode():
    assert {
        name for layer, name in imports() if layer != "modes" and name.startswith("spec_exec.modes")
    } == MODE_INTERFACE


def test_what_importing_and_running_load(tmp_path):
    code = f"""
import importlib.util, sys
import spec_exec.cli.main
assert "torch" not in sys.modules
assert not importlib.util.find_spec("samplers") and not importlib.util.find_spec("modes")
llm = spec_exec.LLM({str(TARGET)!r})
llm.generate_async([1], spec_exec.SamplingParams(max_tokens=None, ignore_eos=True))  # still running at exit
assert not {{"fastapi", "uvicorn", "prometheus_client", "mpi4py", "tensorrt_llm", "triton"}} & sys.modules.keys()
"""
    result = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
