"""The shape of the package: imports point one way, importing costs only what is needed, and the code stays plain."""

import ast
import functools
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tiny_models import TARGET

ROOT = Path(__file__).parents[1]
# Each list goes from the bottom up: a part may import only those before it.
LAYERS = [
    "arithmetic",
    "errors",
    "host",
    "request_file",
    "config",
    "sampling_params",
    "distributed",
    "kernels",
    "checkpoints",
    "chat",
    "models",
    "samplers",
    "modes",
    "executor",
    "prompts",
    "perf_metrics",
    "outputs",
    "llm",
    "llmapi",
    "__init__",
    "serve",
    "batch_job",
    "bench",
    "training",
    "cli",
    "__main__",
]
EXECUTOR_LAYERS = [
    "messages",
    "requests",
    "runner",
    "batch",
    "planner",
    "scheduler",
    "graph_dispatch",
    "host_logits",
    "batch_io",
    "stats",
    "totals",
    "watchdog",
    "loop",
    "startup",
    "py_executor",
    "__init__",
]
MODE_INTERFACE = {"spec_exec.modes", "spec_exec.modes.registry"}
PLUG_INS = {f"spec_exec.modes.{name}" for name in ("draft_target", "dspark", "eagle3", "mtp", "pard", "sa")}


@functools.cache
def sources():
    """The syntax tree of each source file, by its installed name, such as `spec_exec.modes.__init__`."""
    found = {}
    for folder, package in ("spec_exec", ""), ("samplers", "spec_exec."), ("modes", "spec_exec."):
        for path in (ROOT / folder).rglob("*.py"):
            found[package + ".".join(path.relative_to(ROOT).with_suffix("").parts)] = ast.parse(path.read_text())
    return found


@functools.cache
def imports():
    """(importing file, imported module), for every import of spec_exec by itself."""
    found = set()
    for name, tree in sources().items():
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                found |= {(name, alias.name) for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                found |= {(name, module_of(node.module, alias.name)) for alias in node.names}
    return {(name, module) for name, module in found if module.startswith("spec_exec.")}


def module_of(package, imported):
    submodule = f"{package}.{imported}"
    if submodule in sources() or f"{submodule}.__init__" in sources():
        return submodule
    return "spec_exec.llmapi" if package == "spec_exec" and not imported.islower() else package


def within(package, name):
    return f"{name}.".startswith(f"{package}.")


@pytest.mark.parametrize(("package", "layers"), [("spec_exec", LAYERS), ("spec_exec.executor", EXECUTOR_LAYERS)])
def test_imports_point_one_way(package, layers):
    def height(name):
        return layers.index(f"{name}.__init__".removeprefix(f"{package}.").split(".")[0])

    inside = [(name, module) for name, module in imports() if within(package, name) and within(package, module)]
    assert len(inside) > 50
    assert [(name, module) for name, module in inside if height(module) > height(name)] == []


def test_only_modes_know_a_mode():
    outside = {module for name, module in imports() if not within("spec_exec.modes", name)}
    assert {module for module in outside if within("spec_exec.modes", module)} == MODE_INTERFACE


@pytest.mark.parametrize(
    ("part", "forbidden"),
    [
        ("spec_exec.modes.interface", PLUG_INS | {"spec_exec.modes.common"}),
        ("spec_exec.modes.common", PLUG_INS),
        ("spec_exec.checkpoints.families", {"spec_exec.checkpoints.drafters"}),
        ("spec_exec.models.layers", {"spec_exec.checkpoints.drafters", "spec_exec.checkpoints.families"}),
        ("spec_exec.executor", {"spec_exec.checkpoints.drafters", "spec_exec.checkpoints.families"}),
        ("spec_exec.executor.runner", {"spec_exec.executor.requests"}),
    ],
)
def test_a_shared_part_knows_none_of_its_users(part, forbidden):
    imported = {module for name, module in imports() if within(part, name)}
    assert imported
    assert [module for module in imported if any(within(each, module) for each in forbidden)] == []


def test_the_scheduler_and_the_planner_use_no_tensors():
    for name, tree in sources().items():
        if within("spec_exec.executor.scheduler", name) or within("spec_exec.executor.planner", name):
            assert not re.search(r"^(import|from) torch", ast.unparse(tree), re.MULTILINE), name


def test_files_and_public_classes_say_what_they_are():
    undocumented = [name for name, tree in sources().items() if not ast.get_docstring(tree)]
    for name, tree in sources().items():
        classes = [node for node in ast.walk(tree) if isinstance(node, ast.ClassDef) and node.name[0] != "_"]
        undocumented += [f"{name}.{node.name}" for node in classes if not ast.get_docstring(node)]
    assert undocumented == []


def test_a_line_makes_one_assignment():
    def is_packed(node):
        return len(node.targets) > 1 or (isinstance(node.targets[0], ast.Tuple) and isinstance(node.value, ast.Tuple))

    nodes = ((name, node) for name, tree in sources().items() for node in ast.walk(tree))
    assert [(name, node.lineno) for name, node in nodes if isinstance(node, ast.Assign) and is_packed(node)] == []


def test_what_importing_and_running_load(tmp_path):
    code = f"""
import importlib.util, sys
import spec_exec.cli.main
assert "torch" not in sys.modules
assert not importlib.util.find_spec("samplers") and not importlib.util.find_spec("modes")
llm = spec_exec.LLM({str(TARGET)!r})
llm.generate_async([1], spec_exec.SamplingParams(max_tokens=None, ignore_eos=True))  # still running at exit
assert not {{"fastapi", "uvicorn", "prometheus_client", "mpi4py", "tensorrt_llm", "triton"}} & sys.modules.keys()
assert "spec_exec.training" not in sys.modules
"""
    result = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
