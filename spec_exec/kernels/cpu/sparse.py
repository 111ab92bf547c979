"""The kernels of sparse attention, over the C++ library. `kernels/sparse.py` says what they compute."""

from torch import Tensor, float32, int64

from spec_exec.kernels.cpu import commands
from spec_exec.kernels.cpu.commands import FORMATS, NULL, Format
from spec_exec.kernels.cpu.library import Runtime
from spec_exec.kernels.interface import AttentionLayout, Norm
from spec_exec.kernels.sparse import Reading, Source, SparseKernels

_NO_ENTRIES = commands.Entries(NULL, NULL, 0, 0, 0, 0, 0, 0, Format.F32)


class CpuSparseKernels(SparseKernels):
    """Each kernel allocates its output, and submits one command that fills it."""

    def __init__(self, runtime: Runtime) -> None:
        self._allocate = runtime.allocate
        self._address = runtime.address
        self._checked = runtime.checked_address
        self._submit = runtime.submit

    def layer_norm(self, x: Tensor, norm: Norm, bias: Tensor) -> Tensor:
        rows, width = x.shape
        output = self._allocate((rows, width))
        command = commands.LayerNorm(
            input=self._checked(x, float32, rows, width),
            gain=self._checked(norm.gain, float32, width),
            bias=self._checked(bias, float32, width),
            output=self._address(output),
            rows=rows,
            width=width,
            eps=norm.eps,
        )
        self._submit(command)
        return output

    def cache_entries(self, x: Tensor, source: Source) -> None:
        rows = x.shape[0]
        command = commands.CacheEntries(
            input=self._checked(x, float32, rows, source.cache.shape.head_dim),
            write_slots=self._checked(source.layout.write_slots, int64, rows),
            positions=self._checked(source.layout.positions, int64, rows),
            rows=rows,
            entries=self._describe_entries(source, source.layout),
        )
        self._submit(command)

    def compress(self, inputs: Source, position_bias: Tensor, dim: int) -> Tensor:
        rows = inputs.layout.positions.shape[0]
        ratio = len(position_bias)
        halves = inputs.cache.shape.head_dim // (2 * dim)
        output = self._allocate((rows, dim))
        command = commands.Compress(
            position_bias=self._checked(position_bias, float32, ratio, halves * dim),
            output=self._address(output),
            ratio=ratio,
            halves=halves,
            dim=dim,
            inputs=self._describe_entries(inputs, inputs.layout),
            layout=self._describe_rows(inputs.layout, rows),
        )
        self._submit(command)
        return output

    def select(self, queries: Tensor, weights: Tensor, keys: Source, top_k: int) -> Tensor:
        rows, heads = weights.shape
        selection = self._allocate((rows, top_k), int64)
        command = commands.SelectEntries(
            queries=self._checked(queries, float32, rows, heads * keys.cache.shape.head_dim),
            weights=self._checked(weights, float32, rows, heads),
            selection=self._address(selection),
            heads=heads,
            top_k=top_k,
            keys=self._describe_entries(keys, keys.layout),
            layout=self._describe_rows(keys.layout, rows),
        )
        self._submit(command)
        return selection

    def attend(
        self, queries: Tensor, extra_queries: Tensor | None, reading: Reading, scale: float, sinks: Tensor | None
    ) -> Tensor:
        sources = [source for source in (reading.recent, reading.distant) if source is not None]
        shape = sources[0].cache.shape
        layout = sources[0].layout
        if sources[-1].cache.shape.head_dim != shape.head_dim:
            raise ValueError("recent and distant entries must be of one width")
        rows, width = queries.shape
        heads = width // shape.value_dim
        extra_dim = shape.head_dim - shape.value_dim
        top_k = 0 if reading.selection is None else reading.selection.shape[1]
        output = self._allocate((rows, width))
        command = commands.AttendEntries(
            queries=self._checked(queries, float32, rows, heads * shape.value_dim),
            extra_queries=self._checked(extra_queries, float32, rows, heads * extra_dim),
            sinks=self._checked(sinks, float32, heads),
            selection=self._checked(reading.selection, int64, rows, top_k),
            output=self._address(output),
            heads=heads,
            value_dim=shape.value_dim,
            extra_dim=extra_dim,
            window=reading.window,
            top_k=top_k,
            scale=scale,
            recent=self._describe_entries(reading.recent, layout),
            distant=self._describe_entries(reading.distant, layout),
            layout=self._describe_rows(layout, rows),
        )
        self._submit(command)
        return output

    def _describe_entries(self, source: Source | None, rows: AttentionLayout) -> commands.Entries:
        """Describes a source whose page table must have the shape of that in `rows`."""
        if source is None:
            return _NO_ENTRIES
        cache, layout = source
        return commands.Entries(
            data=self._address(cache.keys),
            page_table=self._checked(layout.page_table, int64, *rows.page_table.shape),
            pages=cache.num_pages,
            page_size=cache.page_size,
            table_width=layout.page_table.shape[1],
            ratio=cache.shape.ratio,
            dim=cache.shape.head_dim,
            stride=cache.keys.shape[1],
            format=FORMATS[cache.keys.dtype],
        )

    def _describe_rows(self, layout: AttentionLayout, rows: int) -> commands.EntryRows:
        return commands.EntryRows(
            sequence=self._checked(layout.sequence, int64, rows),
            positions=self._checked(layout.positions, int64, rows),
            key_end=self._checked(layout.key_end, int64, rows),
            rows=rows,
            sequences=layout.page_table.shape[0],
        )
