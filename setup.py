"""Builds the CPU kernels, and installs samplers/ and modes/ inside the spec_exec package."""

import os
import platform
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

SOURCES = Path("spec_exec/kernels/cpu/csrc")
# No fast-math and no contraction: the order and rounding of every sum is part of the promise.
FLAGS = [
    "-std=c++17",
    "-O3",
    "-g0",
    "-ffp-contract=off",
    "-fno-math-errno",
    "-fno-wrapv",
    "-fvisibility=hidden",
    "-pthread",
]
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
# The last flag silences a false warning inside the AVX-512 headers of GCC 12.
AVX512_BW = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-Wno-uninitialized"]
AVX512 = [*AVX512_BW, "-mavx512vnni"]
X86_FLAGS = {"avx2": AVX2, "avx512_bw": AVX512_BW, "avx512": AVX512, "avx512_bf16": [*AVX512, "-mavx512bf16"]}


class ObjectFile(NamedTuple):
    """One compilation of a source file, into a folder of its own."""

    folder: str
    source: str
    flags: list[str]


def object_files() -> list[ObjectFile]:
    """Returns the runtime, and the kernels for each instruction set that this architecture may have."""
    runtime_flags = []
    isa_flags = {"generic": []}
    # A universal build on macOS compiles each file for Arm too, which would refuse the x86 flags.
    if platform.machine() == "x86_64" and "universal" not in sysconfig.get_platform():
        runtime_flags.append("-DSPEC_EXEC_X86")
        isa_flags.update(X86_FLAGS)

    files = [ObjectFile("runtime", "runtime.cpp", runtime_flags)]
    for isa, flags in isa_flags.items():
        files.append(ObjectFile(isa, "isa.cpp", [f"-DSPEC_EXEC_ISA=isa_{isa}", *flags]))
    return files


class BuildKernels(build_ext):
    """The build of the C++ library, which holds the kernels for several instruction sets and picks one at run time."""

    def build_extension(self, ext: Extension) -> None:
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            objects = list(pool.map(self.compile_object, object_files()))
        self.compiler.link_shared_object(
            objects, self.get_ext_fullpath(ext.name), extra_postargs=["-pthread"], target_lang="c++"
        )

    def compile_object(self, job: ObjectFile) -> str:
        """Compiles one object file, and returns its path."""
        folder = str(Path(self.build_temp, job.folder))
        return self.compiler.compile([str(SOURCES / job.source)], folder, extra_postargs=FLAGS + job.flags)[0]


# The extension is optional: without a compiler the package still installs, and runs on the reference kernels.
kernels = Extension(
    "spec_exec.kernels.cpu._native",
    sources=sorted(str(path) for path in SOURCES.glob("*.cpp")),
    depends=sorted(str(path) for path in SOURCES.glob("*.h")),
    optional=True,
    py_limited_api=True,
)

setup(
    packages=[
        *find_packages(include=["spec_exec*"]),
        "spec_exec.samplers",
        "spec_exec.modes",
        "spec_exec.modes.common",
    ],
    package_dir={"spec_exec": "spec_exec", "spec_exec.samplers": "samplers", "spec_exec.modes": "modes"},
    package_data={"spec_exec": ["py.typed"], "spec_exec.bench": ["prompts.txt"], "spec_exec.serve.page": ["static/*"]},
    include_package_data=False,
    ext_modules=[] if os.environ.get("SPEC_EXEC_SKIP_EXTENSION") else [kernels],
    cmdclass={"build_ext": BuildKernels},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
