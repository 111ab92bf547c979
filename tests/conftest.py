import gc
import os
from collections import Counter
from importlib.metadata import EntryPoint, EntryPoints

os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
os.environ["OMP_NUM_THREADS"] = "1"
if os.environ.get("SPEC_EXEC_TEST_DEVICE") != "cuda":  # as `make gpu-check` sets it
    os.environ.update(CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="1")

import huggingface_hub
import pytest

from spec_exec import LLM, host
from spec_exec.checkpoints.source import Checkpoint
from spec_exec.modes import registry

import tiny_models


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Of a `sampled` test's variants, one in so many stays quick, from the first on. On a GPU, all do."""
    counts = Counter()
    for item in items:
        marker = item.get_closest_marker("sampled")
        if marker and not item.get_closest_marker("slow") and os.environ.get("SPEC_EXEC_TEST_DEVICE") != "cuda":
            if counts[item.function] % marker.args[0]:
                item.add_marker(pytest.mark.slow)
            counts[item.function] += 1


def pytest_collection_finish():
    """The libraries' objects live to the end, so the garbage collector need not visit them again and again."""
    gc.freeze()


@pytest.fixture(autouse=True, scope="session")
def one_thread_by_default():
    """Tests run side by side, and their threads would spin on each other's cores. Those of threading ask for more."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(host, "usable_cores", lambda: 1)
        yield


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


@pytest.fixture
def make_llm():
    """Builds `LLM`s, on the trained target by default, and shuts them down afterwards."""
    made = []

    def make(model=tiny_models.TARGET, **options):
        made.append(LLM(model, **tiny_models.unplanned(options)))
        return made[-1]

    yield make
    for llm in made:
        llm.shutdown()


@pytest.fixture(scope="session")
def plain():
    """The trained target without speculation: the baseline."""
    with LLM(tiny_models.TARGET, kv_cache_config={"enable_block_reuse": False}) as llm:
        yield llm


@pytest.fixture(scope="session")
def drafter(tmp_path_factory):
    """The trained PARD drafter as an ordinary language model, with the target's tokenizer."""
    folder = tiny_models.copy_model(
        tiny_models.DATA / "pard", tmp_path_factory.mktemp("drafter") / "model", pard_token=None
    )
    for path in tiny_models.TARGET.glob("tokenizer*"):
        (folder / path.name).write_bytes(path.read_bytes())
    return folder


@pytest.fixture(scope="session")
def random_model(tmp_path_factory):
    """A random Llama with a byte-level tokenizer."""
    return tiny_models.write_model(tmp_path_factory.mktemp("random"))


@pytest.fixture
def probe_modes(monkeypatch):
    """Registers the modes of `probes`, as an installed package would."""
    group = registry.ENTRY_POINT_GROUP
    extra = [EntryPoint(name, f"probes:{name}", group) for name in ("TapRecorder", "OverAccepting")]
    entries = EntryPoints([*registry.entry_points(group=group), *extra])
    monkeypatch.setattr(registry, "entry_points", lambda group: entries)


@pytest.fixture
def no_weights_fetched(monkeypatch):
    monkeypatch.setattr(Checkpoint, "weight_files", lambda self: pytest.fail("weights were fetched"))
