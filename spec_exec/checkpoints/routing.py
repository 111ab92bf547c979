"""The released import path of the routing types, which are defined in `drafters/routing.py`.

Plug-ins that began as a copy of a built-in mode import them from here. Nothing in spec_exec itself should.
"""

from spec_exec.checkpoints.drafters.routing import DrafterKind, DSparkVariant, Route

__all__ = ["DSparkVariant", "DrafterKind", "Route"]
