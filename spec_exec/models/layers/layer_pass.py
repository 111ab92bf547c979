"""`LayerPass`: what the layers of one forward pass share, beside the residual stream."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from spec_exec.checkpoints.layer_spec import RopeSpec
from spec_exec.kernels import AttentionLayout, Cache, Kernels, KvCache
from spec_exec.kernels.sparse import Source
from spec_exec.models import window_pages
from spec_exec.models.layers.rotary import RotaryEmbedding


@dataclass
class LayerPass:
    """The rows of one pass, and what is derived from them, which the first layer to need it computes.

    Make it within the fused pass, since it holds that pass's tensors.
    """

    kernels: Kernels
    rope: RotaryEmbedding
    layout: AttentionLayout
    tokens: Tensor | None = None  # only layers that route by token need them
    rope_positions: Tensor | None = None  # if they are not those of `layout`
    selection: Tensor | None = None  # what the latest indexer chose
    _rotaries: dict[tuple[RopeSpec, int], Tensor] = field(default_factory=dict, init=False)
    _window_layout: AttentionLayout | None = field(default=None, init=False)

    def rotary(self, rope: RopeSpec, earlier: int = 0) -> Tensor:
        """Returns the cosines and sines of the rows' positions, each moved back by `earlier`."""
        if (rope, earlier) not in self._rotaries:
            positions = self.layout.positions if self.rope_positions is None else self.rope_positions
            if earlier:
                shift: Callable[[Tensor], Tensor] = partial(torch.sub, other=earlier)
                positions = self.kernels.torch_call(shift, positions, dtype=torch.int64)
            self._rotaries[rope, earlier] = self.rope.at(positions, rope)
        return self._rotaries[rope, earlier]

    def layout_for(self, cache: Cache) -> AttentionLayout:
        """Returns the layout that finds the rows' pages in `cache`."""
        if not window_pages.is_mapped(cache):
            return self.layout
        if self._window_layout is None:
            assert isinstance(cache, KvCache)
            self._window_layout = window_pages.translate(self.kernels, self.layout, cache)
        return self._window_layout

    def source(self, cache: Cache) -> Source:
        """Returns a cache of entries with its layout."""
        assert isinstance(cache, KvCache)
        return Source(cache, self.layout_for(cache))
