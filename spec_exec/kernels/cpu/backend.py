"""The kernel interface over the C++ library. Shapes and dtypes are checked here, and indices there."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, float32, int64

from spec_exec.arithmetic import ceil_div
from spec_exec.kernels import rounding
from spec_exec.kernels.combinations import Combination
from spec_exec.kernels.cpu import commands, library, packing
from spec_exec.kernels.cpu.commands import FORMATS, NULL, Format
from spec_exec.kernels.cpu.delta_net import CpuDeltaNetKernels
from spec_exec.kernels.cpu.replay import FusedPass
from spec_exec.kernels.cpu.sparse import CpuSparseKernels
from spec_exec.kernels.cpu.streams import CpuStreamKernels
from spec_exec.kernels.interface import (
    AttentionLayout,
    Filters,
    Kernels,
    KvCache,
    KvShape,
    Latent,
    Layers,
    Norm,
    Router,
)
from spec_exec.kernels.memory import Arena, lazy_zeros
from spec_exec.kernels.options import MASK_WORD_BITS, OptionTables, RowHistories, TokenScores
from spec_exec.kernels.packed import GroupedWeight, LinearWeight
from spec_exec.kernels.quantised import SUPER_TABLES, Matrix, QuantisedMatrix

_KV_SLACK = 64  # elements that a vector load may read past the last page
_MAX_LANES = 16


class CpuKernels(Kernels):
    """The C++ back end. Each kernel allocates its output, and submits one command that fills it.

    `copy_kv` only moves data, and does so with torch.
    """

    torch_threads = 1  # torch's pool would spin on the cores that the kernels need
    multiplies_quantised = True
    is_row_invariant = True
    are_trees_invariant = True

    def __init__(self, runtime: library.Runtime, dtype: torch.dtype) -> None:
        self.name = f"cpu ({runtime.isa})"
        self.device = torch.device("cpu")
        self.dtype = dtype
        self.delta_net = CpuDeltaNetKernels(runtime)
        self.sparse = CpuSparseKernels(runtime)
        self.streams = CpuStreamKernels(runtime)
        self._runtime = runtime
        self._arena = Arena()
        self._allocate = runtime.allocate
        self._address = runtime.address
        self._checked = runtime.checked_address
        self._submit = runtime.submit
        self._original_logits = torch.empty(0)  # kept, since faulting in new pages would cost more than the edits

    # Fused passes.

    def fuse(self, layers: Layers) -> Layers:
        return FusedPass(self._runtime, layers)

    def host_call(self, function: Callable[[Tensor], None], x: Tensor) -> Tensor:
        self._runtime.submit_python(function, x)
        return x

    def torch_call(
        self,
        function: Callable[..., Tensor],
        *inputs: Tensor,
        shape: Sequence[int] | None = None,
        dtype: torch.dtype = float32,
    ) -> Tensor:
        call_now = super().torch_call
        if not self._runtime.is_queueing:
            return call_now(function, *inputs, shape=shape, dtype=dtype)

        def fill(output: Tensor, *values: Tensor) -> None:
            output.copy_(call_now(function, *values, shape=shape, dtype=dtype))

        output = self._allocate(tuple(inputs[0].shape if shape is None else shape), dtype)
        self._runtime.submit_python(fill, output, *inputs)
        return output

    # Weights and caches.

    def weight_dtype(self, stored: torch.dtype) -> torch.dtype:
        # 16-bit weights stay as they are stored, since widening them as they are read loses nothing.
        return stored if stored.itemsize == 2 else self.dtype

    def search_scales(self, groups: Tensor, bits: int) -> Tensor:
        num_groups, group_size = groups.shape
        trial_peaks = rounding.trial_peaks(bits)
        scales = self._allocate((num_groups,))
        command = commands.SearchScales(
            weights=self._checked(groups, float32, num_groups, group_size),
            trial_peaks=self._checked(trial_peaks, float32, len(trial_peaks)),
            scales=self._address(scales),
            groups=num_groups,
            group_size=group_size,
            num_trials=len(trial_peaks),
            bits=bits,
        )
        self._submit(command)
        return scales

    def _allocate_grouped(self, count: int, like: Matrix, gated: bool) -> GroupedWeight:
        if isinstance(like, QuantisedMatrix):
            return packing.allocate_quantised(self._arena, count, like, gated)
        return packing.allocate_floats(self._arena, count, like, gated, self.weight_dtype(like.dtype))

    def _fill(self, weight: LinearWeight, matrix: Matrix) -> None:
        if isinstance(matrix, QuantisedMatrix):
            packing.fill_quantised(weight, matrix)
        else:
            packing.fill_floats(weight, matrix)

    def _pack_bias(self, bias: Tensor, gated: bool) -> Tensor:
        return packing.pack_bias(bias, gated)

    def _describe_weight(self, weight: LinearWeight | GroupedWeight) -> commands.Weight:
        data = self._address(weight.data)
        quantisation = weight.quantisation
        if quantisation is None:
            return commands.Weight(data, NULL, FORMATS[weight.data.dtype], weight.in_features)
        tables = {}
        for name, table in quantisation.tables.items():
            tables[name] = commands.Table(
                entries=self._address(table),
                format=FORMATS[table.dtype],
                entries_per_panel=table.shape[-2],
                columns_per_entry=quantisation.super_size if name in SUPER_TABLES else quantisation.group_size,
            )
        return commands.Weight(
            data=data,
            input_order=self._address(quantisation.input_order),
            format=Format[quantisation.code_type.name],
            columns=quantisation.num_columns,
            first_panel=0,
            zero_point=quantisation.zero_point,
            **tables,
        )

    def allocate_kv(self, shape: KvShape, num_pages: int, page_size: int) -> KvCache:
        if shape.ratio:
            return self._allocate_entries(shape, num_pages, page_size, alignment=_MAX_LANES, slack=_KV_SLACK)
        keys = self._zeros_with_slack((num_pages, shape.num_heads, shape.head_dim, page_size))
        values = self._zeros_with_slack((num_pages, shape.num_heads, page_size, shape.value_dim))
        return KvCache(keys, values, shape, num_pages, page_size)

    def _zeros_with_slack(self, shape: tuple[int, ...]) -> Tensor:
        size = math.prod(shape)
        return lazy_zeros((size + _KV_SLACK,), self.dtype)[:size].view(shape)

    def copy_kv(self, caches: Sequence[KvCache], sources: Tensor, destinations: Tensor) -> None:
        self._runtime.submit_python(partial(_copy_kv, caches), sources, destinations)

    # Layers.

    def embed(self, tokens: Tensor, table: LinearWeight) -> Tensor:
        rows = tokens.shape[0]
        output = self._allocate((rows, table.in_features))
        command = commands.Embed(
            weight=self._describe_weight(table),
            tokens=self._checked(tokens if self._runtime.is_queueing else tokens.long().contiguous(), int64, rows),
            output=self._address(output),
            rows=rows,
            in_features=table.in_features,
            out_features=table.out_features,
        )
        self._submit(command)
        return output

    def concat(self, parts: Sequence[Tensor]) -> Tensor:
        if not self._runtime.is_queueing:
            return super().concat(parts)
        rows = parts[0].shape[0]
        output_width = sum(part.shape[1] for part in parts)
        output = self._allocate((rows, output_width))
        first_column = 0
        for part in parts:
            width = part.shape[1]
            command = commands.CopyColumns(
                input=self._checked(part, float32, rows, width),
                output=self._address(output),
                rows=rows,
                width=width,
                output_width=output_width,
                first_column=first_column,
            )
            self._submit(command)
            first_column += width
        return output

    def linear(
        self, x: Tensor, weight: LinearWeight, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        rows = x.shape[0]
        output = self._allocate((rows, weight.out_features))
        command = commands.Linear(
            input=self._checked(x, float32, rows, weight.in_features),
            weight=self._describe_weight(weight),
            bias=self._address(weight.bias),
            norm_gain=self._checked(norm.gain, float32, weight.in_features) if norm else NULL,
            residual=self._checked(residual, float32, rows, weight.out_features),
            output=self._address(output),
            rows=rows,
            in_features=weight.in_features,
            out_features=weight.out_features,
            gated=weight.gated,
            bf16_activations=self.dtype is torch.bfloat16,
            norm_eps=norm.eps if norm else 0.0,
        )
        self._submit(command)
        return output

    def grouped_linear(
        self, x: Tensor, weight: GroupedWeight, choices: Tensor | None = None, may_skip: bool = False
    ) -> Tensor:
        rows, width = x.shape
        num_matrices = weight.data.shape[0]
        num_parts = num_matrices if choices is None else choices.shape[1]
        shared_input = width == weight.in_features
        inputs_per_row = 1 if shared_input else num_parts
        output = self._allocate((rows, num_parts * weight.out_features))
        matmul = commands.Linear(
            input=self._checked(x, float32, rows, inputs_per_row * weight.in_features),
            weight=self._describe_weight(weight),
            bias=NULL,
            norm_gain=NULL,
            residual=NULL,
            output=self._address(output),
            rows=rows * num_parts,
            in_features=weight.in_features,
            out_features=weight.out_features,
            gated=weight.gated,
            bf16_activations=self.dtype is torch.bfloat16,
            norm_eps=0.0,
        )
        command = commands.GroupedLinear(
            matmul=matmul,
            choices=self._checked(choices, int64, rows, num_parts),
            num_parts=num_parts,
            shared_input=shared_input,
            num_matrices=num_matrices,
            may_skip=may_skip,
        )
        self._submit(command)
        return output

    def route(self, logits: Tensor, router: Router, given: Tensor | None = None) -> tuple[Tensor, Tensor]:
        rows, experts = logits.shape
        choices = self._allocate((rows, router.top_k), int64)
        weights = self._allocate((rows, router.top_k))
        command = commands.Route(
            logits=self._checked(logits, float32, rows, experts),
            bias=self._checked(router.bias, float32, experts),
            given=self._checked(given, int64, rows, router.top_k),
            choices=self._address(choices),
            weights=self._address(weights),
            rows=rows,
            experts=experts,
            top_k=router.top_k,
            groups=router.num_groups,
            top_groups=router.top_groups,
            sigmoid=router.sigmoid,
            sqrt_softplus=router.sqrt_softplus,
            normalise=router.normalise,
            scale=router.scale,
        )
        self._submit(command)
        return choices, weights

    def mix(self, parts: Tensor, weights: Tensor, residual: Tensor | None) -> Tensor:
        rows, num_parts = weights.shape
        width = parts.shape[1] // num_parts
        output = self._allocate((rows, width))
        command = commands.Mix(
            parts=self._checked(parts, float32, rows, num_parts * width),
            weights=self._checked(weights, float32, rows, num_parts),
            residual=self._checked(residual, float32, rows, width),
            output=self._address(output),
            rows=rows,
            num_parts=num_parts,
            width=width,
        )
        self._submit(command)
        return output

    def rms_norm(self, x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
        rows, width = x.shape
        num_heads = max(1, width // len(norm.gain))
        head_dim = ceil_div(width, num_heads)
        output = self._allocate((rows, width))
        command = commands.RmsNorm(
            input=self._checked(x, float32, rows, num_heads * head_dim),
            gain=self._checked(norm.gain, float32, head_dim),
            residual=self._checked(residual, float32, rows, width),
            output=self._address(output),
            rows=rows * num_heads,
            width=head_dim,
            eps=norm.eps,
        )
        self._submit(command)
        return output

    def combine(self, combination: Combination, a: Tensor, b: Tensor | None = None) -> Tensor:
        rows, width = a.shape
        b_width = 1 if b is None or b.shape[1] == 1 else width
        output = self._allocate((rows, width))
        command = commands.Combine(
            a=self._checked(a, float32, rows, width),
            b=self._checked(b, float32, rows, b_width),
            output=self._address(output),
            rows=rows,
            width=width,
            b_width=b_width,
            formula=combination.formula,
            constant=combination.constant,
        )
        self._submit(command)
        return output

    def take_rows(self, table: Tensor, choices: Tensor) -> Tensor:
        rows, num_parts = choices.shape
        table_rows, width = table.shape
        output = self._allocate((rows, num_parts * width))
        command = commands.TakeRows(
            table=self._checked(table, float32, table_rows, width),
            choices=self._checked(choices, int64, rows, num_parts),
            output=self._address(output),
            rows=rows * num_parts,
            width=width,
            table_rows=table_rows,
        )
        self._submit(command)
        return output

    # Attention.

    def rotary(self, positions: Tensor, inv_freq: Tensor, scale: float) -> Tensor:
        rows = positions.shape[0]
        pairs = inv_freq.shape[0]
        output = self._allocate((rows, 2 * pairs))
        command = commands.Rotary(
            positions=self._checked(positions, int64, rows),
            inv_freq=self._checked(inv_freq, float32, pairs),
            output=self._address(output),
            rows=rows,
            pairs=pairs,
            scale=scale,
        )
        self._submit(command)
        return output

    def rotate(self, x: Tensor, rotary: Tensor, head_dim: int, last_pairs: bool = False) -> Tensor:
        rows, width = x.shape
        num_heads = width // head_dim
        rotary_dim = rotary.shape[1]
        output = self._allocate((rows, width))
        command = commands.Rotate(
            input=self._checked(x, float32, rows, num_heads * head_dim),
            rotary=self._checked(rotary, float32, rows, min(head_dim, rotary_dim)),  # no wider than a head
            output=self._address(output),
            rows=rows,
            heads=num_heads,
            head_dim=head_dim,
            rotary_dim=rotary_dim,
            last_pairs=last_pairs,
        )
        self._submit(command)
        return output

    def rope_and_cache(
        self,
        qkv: Tensor,
        rotary: Tensor,
        cache: KvCache,
        layout: AttentionLayout,
        qk_norms: tuple[Norm, Norm] | None,
        normalises_values: bool = False,
    ) -> Tensor:
        rows, width = qkv.shape
        head_dim = cache.shape.head_dim
        rotary_dim = rotary.shape[1]
        query_width = width - 2 * cache.shape.num_heads * head_dim
        query_heads = _count_query_heads(query_width, cache)
        queries = self._allocate((rows, query_width))
        command = commands.RopeAndCache(
            qkv=self._checked(qkv, float32, rows, width),
            rotary=self._checked(rotary, float32, rows, min(head_dim, rotary_dim)),  # no wider than a head
            query_gain=self._checked(qk_norms[0].gain, float32, head_dim) if qk_norms else NULL,
            key_gain=self._checked(qk_norms[1].gain, float32, head_dim) if qk_norms else NULL,
            write_slots=self._checked(layout.write_slots, int64, rows),
            queries=self._address(queries),
            rows=rows,
            query_heads=query_heads,
            rotary_dim=rotary_dim,
            normalises_values=normalises_values,
            norm_eps=qk_norms[0].eps if qk_norms else 0.0,
            cache=self._describe_cache(cache),
        )
        self._submit(command)
        return queries

    def cache_latent(
        self, queries: Latent, key: Latent, norm: Norm, rotary: Tensor, cache: KvCache, layout: AttentionLayout
    ) -> Tensor:
        query_latents, query_ropes = queries
        key_latents, key_ropes = key
        rows = rotary.shape[0]
        latent_dim = cache.shape.value_dim
        rope_dim = cache.shape.head_dim - latent_dim
        query_heads = query_latents.shape[1] // latent_dim
        output = self._allocate((rows, query_heads * cache.shape.head_dim))
        command = commands.CacheLatent(
            query_latents=self._checked(query_latents, float32, rows, query_heads * latent_dim),
            query_ropes=self._checked(query_ropes, float32, rows, query_heads * rope_dim),
            key_latents=self._checked(key_latents, float32, rows, latent_dim),
            key_ropes=self._checked(key_ropes, float32, rows, rope_dim),
            gain=self._checked(norm.gain, float32, latent_dim),
            rotary=self._checked(rotary, float32, rows, rope_dim),
            write_slots=self._checked(layout.write_slots, int64, rows),
            queries=self._address(output),
            rows=rows,
            query_heads=query_heads,
            norm_eps=norm.eps,
            cache=self._describe_cache(cache),
        )
        self._submit(command)
        return output

    def attention(
        self,
        queries: Tensor,
        cache: KvCache,
        layout: AttentionLayout,
        scale: float,
        window: int | None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        rows, width = queries.shape
        sequences, table_width = layout.page_table.shape
        tree = layout.tree
        tree_width = tree.ancestors.shape[1] if tree else 0
        query_heads = _count_query_heads(width, cache)
        output = self._allocate((rows, query_heads * cache.shape.value_dim))
        command = commands.Attention(
            queries=self._checked(queries, float32, rows, width),
            page_table=self._checked(layout.page_table, int64, sequences, table_width),
            sequence=self._checked(layout.sequence, int64, rows),
            positions=self._checked(layout.positions, int64, rows),
            key_end=self._checked(layout.key_end, int64, rows),
            tree_start=self._checked(tree.start, int64, rows) if tree else NULL,
            ancestors=self._checked(tree.ancestors, torch.bool, rows, tree_width) if tree else NULL,
            sinks=self._checked(sinks, float32, query_heads),
            output=self._address(output),
            rows=rows,
            query_heads=query_heads,
            sequences=sequences,
            table_width=table_width,
            tree_width=tree_width,
            window=window or 0,
            scale=scale,
            cache=self._describe_cache(cache),
        )
        self._submit(command)
        return output

    def _describe_cache(self, cache: KvCache) -> commands.KvCache:
        return commands.KvCache(
            keys=self._address(cache.keys),
            values=self._address(cache.values),
            pages=cache.num_pages,
            heads=cache.shape.num_heads,
            page_size=cache.page_size,
            head_dim=cache.shape.head_dim,
            value_dim=cache.shape.value_dim,
            format=FORMATS[cache.keys.dtype],
        )

    # Requests' options.

    def edit_logits(self, logits: Tensor, tables: OptionTables, rows: RowHistories) -> Tensor:
        num_rows, vocab_size = logits.shape
        num_slots = len(tables.is_edited)
        num_drafts = rows.drafts.shape[1]
        mask_rows = len(tables.masks)
        if len(self._original_logits) < logits.numel():
            self._original_logits = torch.empty(logits.numel(), dtype=float32)
        originals = self._original_logits[: logits.numel()].view_as(logits)
        command = commands.EditLogits(
            logits=self._checked(logits, float32, num_rows, vocab_size),
            originals=self._address(originals),
            slots=self._checked(rows.slots, int64, num_rows),
            positions=self._checked(rows.positions, int64, num_rows),
            drafts=self._checked(rows.drafts, int64, num_rows, num_drafts),
            is_edited=self._checked(tables.is_edited, torch.bool, num_slots),
            is_masked=self._checked(tables.is_masked, torch.bool, num_slots),
            num_scores=self._checked(tables.num_scores, int64, num_slots),
            repetition=self._checked(tables.repetition, float32, num_slots),
            presence=self._checked(tables.presence, float32, num_slots),
            frequency=self._checked(tables.frequency, float32, num_slots),
            min_len=self._checked(tables.min_len, int64, num_slots),
            counts=self._checked(tables.counts, torch.int32, num_slots, vocab_size),
            marks=self._checked(tables.marks, torch.uint8, num_slots, vocab_size),
            biases=self._checked(tables.biases, float32, num_slots, vocab_size),
            masks=self._checked(tables.masks, torch.int32, mask_rows, ceil_div(vocab_size, MASK_WORD_BITS)),
            rows=num_rows,
            vocab=vocab_size,
            num_drafts=num_drafts,
            num_slots=num_slots,
            mask_rows=mask_rows,
        )
        self._submit(command)
        return originals

    def score_tokens(self, logits: Tensor, rows: Tensor, tokens: Tensor, counts: Tensor, width: int) -> TokenScores:
        logit_rows, vocab_size = logits.shape
        num_tokens = len(tokens)
        scores = TokenScores(
            tokens=self._allocate((num_tokens, width), int64),
            logprobs=self._allocate((num_tokens, width)),
            ranks=self._allocate((num_tokens,), int64),
        )
        command = commands.ScoreTokens(
            logits=self._checked(logits, float32, logit_rows, vocab_size),
            rows=self._checked(rows, int64, num_tokens),
            tokens=self._checked(tokens, int64, num_tokens),
            counts=self._checked(counts, int64, num_tokens),
            scored=self._address(scores.tokens),
            logprobs=self._address(scores.logprobs),
            ranks=self._address(scores.ranks),
            num_tokens=num_tokens,
            width=width,
            logit_rows=logit_rows,
            vocab=vocab_size,
        )
        self._submit(command)
        return scores

    # Sampling.

    def filter_logits(self, logits: Tensor, filters: Filters) -> Tensor:
        rows, vocab_size = logits.shape
        scores = self._allocate((rows, vocab_size))
        command = commands.FilterLogits(
            logits=self._checked(logits, float32, rows, vocab_size),
            temperature=self._checked(filters.temperature, float32, rows),
            top_k=self._checked(filters.top_k, int64, rows),
            top_p=self._checked(filters.top_p, float32, rows),
            min_p=self._checked(filters.min_p, float32, rows),
            scores=self._address(scores),
            rows=rows,
            vocab=vocab_size,
        )
        self._submit(command)
        return scores

    def gumbel_argmax(self, scores: Tensor, seeds: Tensor, offsets: Tensor) -> Tensor:
        rows, vocab_size = scores.shape
        tokens = self._allocate((rows,), int64)
        command = commands.GumbelArgmax(
            scores=self._checked(scores, float32, rows, vocab_size),
            seeds=self._checked(seeds, int64, rows),
            offsets=self._checked(offsets, int64, rows),
            tokens=self._address(tokens),
            rows=rows,
            vocab=vocab_size,
        )
        self._submit(command)
        return tokens

    def top_share(self, logits: Tensor, scales: Tensor, seeds: Tensor, offsets: Tensor) -> Tensor:
        rows, vocab_size = logits.shape
        shares = self._allocate((rows,))
        command = commands.TopShare(
            logits=self._checked(logits, float32, rows, vocab_size),
            scales=self._checked(scales, float32, rows),
            seeds=self._checked(seeds, int64, rows),
            offsets=self._checked(offsets, int64, rows),
            shares=self._address(shares),
            rows=rows,
            vocab=vocab_size,
        )
        self._submit(command)
        return shares

    def read_memory(self, data: Tensor, streams: int, prefetch_distance: int) -> None:
        """Reads a byte tensor on every thread and computes nothing, for measuring memory bandwidth."""
        command = commands.ReadMemory(
            data=self._checked(data, torch.uint8, len(data)),
            bytes=len(data),
            streams=max(1, streams),
            prefetch_distance=prefetch_distance,
        )
        self._submit(command)


def _count_query_heads(width: int, cache: KvCache) -> int:
    if width < 0 or width % (cache.shape.num_heads * cache.shape.head_dim):
        raise ValueError(f"{width} query features do not form whole groups of heads for {cache.shape}")
    return width // cache.shape.head_dim


def _copy_kv(caches: Sequence[KvCache], sources: Tensor, destinations: Tensor) -> None:
    moves = destinations >= 0
    if not moves.any():
        return
    sources = sources[moves]
    destinations = destinations[moves]
    page_size = caches[0].page_size
    source_index = (sources // page_size, sources % page_size)
    destination_index = (destinations // page_size, destinations % page_size)
    for cache in caches:
        # Both are seen as [pages, page_size, heads, features].
        keys = cache.keys.permute(0, 3, 1, 2)
        values = cache.values.transpose(1, 2)
        keys[destination_index] = keys[source_index]
        values[destination_index] = values[source_index]
