import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import spec_exec.kernels

pytest.importorskip("triton")

SHARED_MEMORY = {80: 99 << 10, 90: 227 << 10}  # sm_80 has 163 KB, but sm_86 and sm_89 get the same tiles
QUICK = ["quantised", "invariant_with_fp8_cache", "hybrids", "sparse"]


@pytest.mark.timeout(900)
@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize(
    ("dtype", "further"),
    [
        pytest.param("bfloat16", []),
        *(
            pytest.param(dtype, ["others", "every_format"], marks=pytest.mark.slow)
            for dtype in ("bfloat16", "float16", "float32")
        ),
    ],
)
def test_every_kernel_compiles_at_real_sizes_and_fits_shared_memory(capability, dtype, further, tmp_path):
    """In another process, since this one may interpret Triton."""
    script = Path(__file__).with_name("compile_kernels.py")
    result = subprocess.run(
        [sys.executable, script, str(capability), dtype, "qwen3_8b", "deepseek_v3", *QUICK, *further],
        env=os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    needs = json.loads(result.stdout)
    sources = "".join(path.read_text() for path in Path(spec_exec.kernels.__file__).parent.glob("triton/*.py"))
    assert needs.keys() == set(re.findall(r"(?m)^ +(_\w+)\[.*\]\(", sources))  # all that are ever launched
    assert len(re.findall(r"(?m)^    (follow_last|wait_for_last)_kernel\(\)", sources)) == len(needs) + 1  # each waits
    assert 0 < max(needs.values()) <= SHARED_MEMORY[capability], needs
