#!/bin/sh
# Creates .venv and installs this checkout into it, editable. Usage: install.sh [EXTRAS]
set -eu
python=${PYTHON:-python3}
"$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' ||
    { echo "spec_exec needs Python 3.11 or newer. Name one, as in: make PYTHON=python3.12" >&2; exit 1; }
[ -x .venv/bin/pip ] || "$python" -m venv .venv
pip=".venv/bin/pip --disable-pip-version-check"

# On Linux the default torch brings gigabytes of CUDA libraries, which are of no use without a GPU.
if [ "$(uname)" = Linux ] && ! command -v nvidia-smi >/dev/null && ! $pip show -q torch 2>/dev/null; then
    cpu_build="$(grep '^torch==' constraints.txt)+cpu"
    echo "Installing $cpu_build"
    $pip install -q --no-deps "$cpu_build" 2>/dev/null ||
        $pip install -q --no-deps --retries 1 --timeout 15 --index-url https://download.pytorch.org/whl/cpu "$cpu_build" ||
        echo "The CPU build of torch cannot be had; taking the default build, which is several GB."
fi

echo "Installing spec_exec and compiling its kernels"
$pip install -q -c constraints.txt -e ".${1:+[$1]}"

# The tests read the chat templates that trl ships, and never import it, so they need none of its dependencies.
[ "${1:-}" != dev ] || $pip install -q -c constraints.txt --no-deps trl
