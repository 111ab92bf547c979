"""An LLM inference executor built around speculative decoding: same tokens, sooner.

The public names are those of `spec_exec.llmapi`. They load on first use, so that `spec-exec --help` and a
mistyped option need not wait for torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from spec_exec.llmapi import *  # noqa: F403

__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    """Returns a public name, or `__all__`, from `spec_exec.llmapi`, which the first such call imports."""
    # Every public name is a class. Python also looks here for a submodule, which must not cost that import.
    if name == "__all__" or name[0].isupper():
        llmapi = importlib.import_module("spec_exec.llmapi")
        if name == "__all__" or name in llmapi.__all__:
            return getattr(llmapi, name)
    raise AttributeError(f"module 'spec_exec' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*globals(), *__getattr__("__all__")]
