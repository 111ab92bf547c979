#!/bin/sh
# Installs this checkout offline into a temporary folder, without its C++ extension, and runs benchmarks/gpu_check.py
# on that. PYTHON brings the dependencies; the wheels in the folder WHEELS are added to them.
set -eu
python=${PYTHON:-python3}
site=$(mktemp -d)
trap 'rm -rf "$site"' EXIT
export PYTHONPATH="$site${PYTHONPATH:+:$PYTHONPATH}" HF_HUB_OFFLINE=1 SPEC_EXEC_SKIP_EXTENSION=1
install() {
    "$python" -m pip install -q --disable-pip-version-check --no-index --no-deps --no-build-isolation --upgrade \
        --target "$site" "$@"
}
[ -z "${WHEELS:-}" ] || install "$WHEELS"/*.whl

"$python" - <<'END'
import importlib.metadata, importlib.util, os, shutil, sys, sysconfig
needed = "torch triton transformers pydantic psutil llguidance cachetools pytest pytest_timeout setuptools".split()
missing = [name for name in needed if not importlib.util.find_spec(name)]
if "setuptools" not in missing and int(importlib.metadata.version("setuptools").partition(".")[0]) < 77:
    missing.append("'setuptools>=77'")
if missing:
    sys.exit(
        f"{sys.executable} lacks {', '.join(missing)}. Install that. Or, where there is a network, run\n"
        f"  pip download -d wheels --only-binary :all: --python-version {sysconfig.get_python_version()} {' '.join(missing)}\n"
        "and then, here: make gpu-check WHEELS=wheels"
    )
has_headers = os.path.exists(os.path.join(sysconfig.get_path("include"), "Python.h"))
if not (has_headers and (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang"))):
    print("note: on a GPU, Triton needs a C compiler and Python.h, and one seems to be missing.", file=sys.stderr)
END
install .
"$python" benchmarks/gpu_check.py "$@"
