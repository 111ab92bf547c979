"""A quantised model's peak memory, as `make bench-memory` measures it. Downloads SmolLM2-135M-Instruct."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from gguf import GGMLQuantizationType
from huggingface_hub import snapshot_download

from gguf_files import write_gguf

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BENCHMARK = Path(__file__).parents[1] / "benchmarks" / "peak_memory.py"


@pytest.mark.timeout(900)
def test_the_peak_is_near_the_size_of_the_file_and_inspect_predicts_it(tmp_path):
    """So small a model's activations count for more than a large one's. Widened, its weights alone would be 1.9x."""
    folder = Path(snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"]))
    path = write_gguf(folder, tmp_path / "model.gguf", GGMLQuantizationType.Q8_0, pre="smollm")
    table = subprocess.run([sys.executable, BENCHMARK, path], stdout=subprocess.PIPE, text=True, check=True).stdout
    files, weights, program, kv, predicted, peak = map(int, re.findall(r"(\d+) MB", table))
    assert weights == pytest.approx(files, rel=0.03)
    assert files < peak - program - kv < 1.25 * files
    assert peak == pytest.approx(predicted, rel=0.1)
