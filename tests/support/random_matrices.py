"""Random quantised matrices, in every form that a checkpoint can have."""

import torch

from spec_exec.arithmetic import ceil_div
from spec_exec.kernels.quantised import WHOLE_ROW, CodeType, QuantisedMatrix

HALF = torch.float16
# Each form's code type, group size, zero point and super size, and the dtypes of its tables.
_FORMS = {
    "q4_0": (CodeType.UINT4, 32, 8, WHOLE_ROW, {"scales": HALF}),
    "q5_0": (CodeType.UINT5, 32, 16, WHOLE_ROW, {"scales": HALF}),
    "q5_1": (CodeType.UINT5, 32, 0, WHOLE_ROW, {"scales": HALF, "offsets": HALF}),
    "q8_0": (CodeType.UINT8, 32, 128, WHOLE_ROW, {"scales": HALF}),
    "q4_k": (
        CodeType.UINT4,
        32,
        0,
        256,
        {"scales": torch.uint8, "offsets": torch.uint8, "super_scales": HALF, "super_offsets": HALF},
    ),
    "q6_k": (CodeType.UINT6, 16, 32, 256, {"scales": torch.int8, "super_scales": HALF}),
    "int6": (CodeType.UINT6, 32, 32, WHOLE_ROW, {"scales": HALF}),
    "gptq": (CodeType.UINT4, 128, 0, WHOLE_ROW, {"scales": HALF, "zero_points": torch.uint8}),
    "gptq_act_order": (CodeType.UINT4, 32, 0, WHOLE_ROW, {"scales": HALF, "zero_points": torch.uint8}),
    "gptq_8bit": (CodeType.UINT8, 128, 0, WHOLE_ROW, {"scales": HALF, "zero_points": torch.uint8}),
    "int4_by_16": (CodeType.UINT4, 16, 8, WHOLE_ROW, {"scales": torch.bfloat16}),
    "w8a8": (CodeType.UINT8, WHOLE_ROW, 128, WHOLE_ROW, {"scales": torch.float32}),
    "mxfp4": (CodeType.E2M1, 32, 0, WHOLE_ROW, {"scales": torch.float8_e8m0fnu}),
    "nvfp4": (CodeType.E2M1, 16, 0, WHOLE_ROW, {"scales": torch.float8_e4m3fn, "super_scales": torch.float32}),
    "fp8_channel": (CodeType.E4M3, WHOLE_ROW, 0, WHOLE_ROW, {"scales": torch.float32}),
    "fp8_block": (CodeType.E4M3, 128, 0, WHOLE_ROW, {"scales": torch.float32}),
}
FORMS = tuple(_FORMS)


def random_matrix(form, out_features, in_features, seed=0):
    """A matrix of random codes and tables, whose weights are roughly of the size `in_features ** -0.5`."""
    code_type, group_size, zero_point, super_size, dtypes = _FORMS[form]
    generator = torch.Generator().manual_seed(seed)
    num_codes = 1 << code_type.bits
    codes = torch.randint(num_codes, (out_features, in_features), generator=generator, dtype=torch.uint8)
    if code_type is CodeType.E4M3:
        codes[(codes & 127) == 127] = 0  # NaN
    unit = in_features**-0.5 / code_type.values_of(codes).std().item()

    def table(name, dtype):
        size = super_size if name.startswith("super_") else group_size
        spread = torch.rand(out_features, ceil_div(in_features, size), generator=generator) + 0.5
        sizes = {"scales": unit, "offsets": -unit * num_codes / 2, "zero_points": num_codes / 2}
        if f"super_{name}" in dtypes:
            return (spread * 32).to(dtype)
        if name.startswith("super_"):
            return (spread * sizes[name.removeprefix("super_")] / 32).to(dtype)
        return (spread * sizes[name]).to(dtype)

    tables = {name: table(name, dtype) for name, dtype in dtypes.items()}
    if form == "gptq_act_order":
        groups = torch.randperm(in_features, generator=generator) // group_size
        return QuantisedMatrix.from_scattered_groups(code_type, codes, groups, **tables)
    return QuantisedMatrix(
        code_type=code_type, codes=codes, group_size=group_size, zero_point=zero_point, super_size=super_size, **tables
    )
