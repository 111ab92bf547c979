import subprocess
from pathlib import Path

import pytest

from spec_exec.kernels.cpu import CpuKernels, library

NATIVE = library.load()
ISAS = library.runnable_isas(NATIVE)
# The generic build stands in for vector widths that this processor lacks.
WIDTHS = [pytest.param(lanes, id=f"generic{lanes}", marks=pytest.mark.slow) for lanes in (8, 16)]


@pytest.fixture(scope="session", params=ISAS + WIDTHS)
def cpu(request, tmp_path_factory):
    """`cpu(dtype, threads)` gives the C++ kernels, once for each instruction set."""
    native, isa = NATIVE, request.param
    if isinstance(isa, int):
        built = str(tmp_path_factory.mktemp("kernels") / "generic.so")
        flags = f"-std=c++17 -O1 -w -ffp-contract=off -DSPEC_EXEC_ISA=isa_generic -DSPEC_EXEC_GENERIC_LANES={isa}"
        sources = Path(library.__file__).with_name("csrc").glob("*.cpp")
        subprocess.run(["c++", *flags.split(), "-shared", "-fPIC", "-pthread", *sources, "-o", built], check=True)
        native, isa = library.load(built), "generic"
    return lambda dtype, threads=2: CpuKernels(library.Runtime(native, isa, threads), dtype)
