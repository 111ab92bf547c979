#!/bin/sh
# Installs this checkout offline into a temporary folder, without its C++ extension, and runs benchmarks/gpu_check.py
# on that. PYTHON brings the dependencies; the wheels in the folder WHEELS are added to them.
set -eu
python=${PYTHON:-python3}
site=$(mktemp -d)
trap 'rm -rf "$site"' EXIT
SPEC_EXEC_SKIP_EXTENSION=1 "$python" -m pip install -q --disable-pip-version-check --no-index --no-deps \
    --no-build-isolation --target "$site" . ${WHEELS:+"$WHEELS"/*.whl}
export PYTHONPATH="$site${PYTHONPATH:+:$PYTHONPATH}" HF_HUB_OFFLINE=1

"$python" - <<'END'
import importlib.util, sys
needed = "torch triton transformers pydantic psutil pytest pytest_timeout".split()
if missing := [name for name in needed if not importlib.util.find_spec(name)]:
    sys.exit(f"{sys.executable} lacks {', '.join(missing)}. Install that, or name a folder of wheels: WHEELS=folder")
END
"$python" benchmarks/gpu_check.py "$@"
