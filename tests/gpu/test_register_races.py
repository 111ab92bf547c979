"""The search for register races, on listings that are short enough to check by eye."""

import pytest

pytest.importorskip("triton")

from register_races import find_races

MATMUL = "HGMMA.64x64x16.F32.BF16 R24, R{}, gdesc[UR16], R24, gsb0"
WAIT = "WARPGROUP.DEPBAR.LE gsb0, {:#x}"
LOOP = "@P0 BRA 0x0"


@pytest.mark.parametrize(
    ("lines", "racing"),
    [
        (["MOV R89, R2", MATMUL.format(88), LOOP], [0]),
        (["MOV R89, R2", MATMUL.format(88), WAIT.format(0), LOOP], []),
        (["MOV R92, R89", MATMUL.format(88), LOOP], []),
        (["MOV R88, R2", "MOV R92, R2", MATMUL.format(88), MATMUL.format(92), WAIT.format(1), LOOP], [1]),
        ([MATMUL.format(88), "LDG.E.64 R86, desc[UR4][R2.64]", "LDS.128 R88, [R2]", "STS [R88], R89"], [2]),
        ([MATMUL.format(88), "@P0 BRA 0x30", WAIT.format(0), "SHFL.IDX PT, R91, R2, R3, 0x1f"], [3]),
    ],
)
def test_a_write_races_until_a_wait_covers_the_matmul_that_reads_the_register(lines, racing):
    listing = "\n".join(f"/*{16 * index:04x}*/  {line} ;" for index, line in enumerate([*lines, "EXIT"]))
    assert [race.address // 16 for race in find_races(listing)] == racing
