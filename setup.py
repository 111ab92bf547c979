"""Builds the CPU kernels, and installs samplers/ and modes/ inside the spec_exec package."""

import os
import platform
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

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
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mavx512vnni", "-Wno-uninitialized"]
X86_FLAGS = {"avx2": AVX2, "avx512": AVX512, "avx512_bf16": [*AVX512, "-mavx512bf16"]}


class BuildKernels(build_ext):
    """Compiles isa.cpp once per instruction set; the library picks one when it is loaded."""

    def build_extension(self, ext: Extension) -> None:
        x86 = platform.machine() == "x86_64" and "universal" not in sysconfig.get_platform()
        jobs = [("runtime", "runtime.cpp", ["-DSPEC_EXEC_X86"] if x86 else [])]
        for isa, flags in {"generic": [], **(X86_FLAGS if x86 else {})}.items():
            jobs.append((isa, "isa.cpp", [f"-DSPEC_EXEC_ISA=isa_{isa}", *flags]))

        def compile_object(job: tuple[str, str, list[str]]) -> str:
            name, source, flags = job
            folder = str(Path(self.build_temp, name))
            return self.compiler.compile([str(SOURCES / source)], folder, extra_postargs=FLAGS + flags)[0]

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            objects = list(pool.map(compile_object, jobs))
        self.compiler.link_shared_object(
            objects, self.get_ext_fullpath(ext.name), extra_postargs=["-pthread"], target_lang="c++"
        )


# Optional: without a compiler the package still installs, and runs on the reference kernels.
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
    package_data={"spec_exec": ["py.typed"], "spec_exec.bench": ["prompts.txt"]},
    include_package_data=False,
    ext_modules=[] if os.environ.get("SPEC_EXEC_SKIP_EXTENSION") else [kernels],
    cmdclass={"build_ext": BuildKernels},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
