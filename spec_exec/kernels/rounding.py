"""Rounds a floating-point matrix to int8, int6 or int4 while it loads. It needs no calibration data.

With 8 bits, a group's scale is just large enough for its largest weight. With fewer, that wastes codes on one outlier,
so several scales are tried, and the one that leaves the least error is kept. The errors of large weights count for
more: plain least squares clips those weights, which harms a real model more than its smaller error helps.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from spec_exec.arithmetic import ceil_div
from spec_exec.kernels.formats import WeightFormat
from spec_exec.kernels.quantised import CodeType, QuantisedMatrix

_CHUNK_WEIGHTS = 1 << 18  # rounded at a time, so that the float32 temporaries stay in the processor's cache
_SMALLEST_SCALE = 1e-30  # keeps a group of zeros from dividing by zero

ScaleSearch = Callable[[Tensor, int], Tensor]
"""A function like `search_scales`."""


def round_matrix(weight: Tensor, weight_format: WeightFormat, search: ScaleSearch) -> QuantisedMatrix:
    """Returns `weight` as symmetric integers, with a bfloat16 scale for each group."""
    bits = weight_format.bits
    group_size = weight_format.group_size
    assert bits is not None
    assert group_size is not None
    zero_point = 1 << (bits - 1)
    num_rows, in_features = weight.shape
    codes = torch.empty(num_rows, in_features, dtype=torch.uint8, device=weight.device)
    scales = torch.empty(num_rows, ceil_div(in_features, group_size), dtype=torch.bfloat16, device=weight.device)

    rows_per_chunk = max(1, _CHUNK_WEIGHTS // in_features)
    for first in range(0, num_rows, rows_per_chunk):
        rows = slice(first, first + rows_per_chunk)
        groups = F.pad(weight[rows].float(), (0, -in_features % group_size)).contiguous().view(-1, group_size)
        exact_scales = groups.abs().amax(1) / 127 if bits == 8 else search(groups, bits)
        chunk_scales = exact_scales.where(exact_scales.abs() > _SMALLEST_SCALE, _SMALLEST_SCALE).bfloat16()
        integers = (groups / chunk_scales[:, None].float()).round_().clamp_(-zero_point, zero_point - 1)
        # No integer stands for a weight that is NaN or infinite, so its group's scale has to carry the fault.
        chunk_scales.masked_fill_(~groups.sum(1).isfinite(), torch.nan)
        codes[rows] = integers.add_(zero_point).view(-1, scales.shape[1] * group_size)[:, :in_features]
        scales[rows] = chunk_scales.view(-1, scales.shape[1])

    code_type = CodeType(weight_format.name)
    return QuantisedMatrix(
        code_type=code_type, codes=codes, group_size=group_size, scales=scales, zero_point=zero_point
    )


def trial_peaks(bits: int) -> Tensor:
    """Returns the values, in units of the scale, at which the search tries to put a group's largest weight.

    They lie around the lowest integer, which has no positive twin. So a scale is negative if that weight is positive.
    """
    return torch.linspace(-1.5, 1.5, steps=13) - (1 << (bits - 1))


def search_scales(groups: Tensor, bits: int) -> Tensor:
    """Returns the best scale that was found for each row of float32 `[groups, group size]` weights.

    Each trial rounds the weights w to integers q, and each squared error counts m = w² times. The scale that fits best
    is then Σmwq / Σmq², and it leaves an error of Σmw² - (Σmwq)² / Σmq². So the trial with the largest last term wins.
    """
    limit = 1 << (bits - 1)
    peaks = groups.gather(1, groups.abs().argmax(1, keepdim=True))
    relative = groups / peaks.where(peaks != 0, 1)  # from -1 to 1
    best_scales = torch.zeros_like(peaks)
    best_fits = torch.zeros_like(peaks)
    for trial in trial_peaks(bits).tolist():
        integers = (relative * trial).round().clamp(-limit, limit - 1)
        weighted = integers * relative.square()
        products = (relative * weighted).sum(1, keepdim=True)
        scales = products / (integers * weighted).sum(1, keepdim=True).clamp(min=1)
        fits = scales * products
        best_scales = scales.where(fits > best_fits, best_scales)
        best_fits = fits.maximum(best_fits)
    return (best_scales * peaks).flatten()
