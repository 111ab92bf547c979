"""Finds, in a kernel's machine code, writes to registers that a tensor core may still be reading.

On Hopper a warp group's matmul, HGMMA, runs asynchronously, and may take its left operand from four registers. They
must not change until a wait has covered that matmul. Triton and ptxas do not always see to that, and the result is then
wrong only if the timing is unlucky. So no test on a GPU can rule it out, but reading the code can.
"""

import re
import subprocess
import tempfile
from typing import NamedTuple

import triton

INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@\S+\s+)?(\S+)\s*([^;]*);")
REGISTER = re.compile(r"R(\d+)(\.reuse)?")
PREDICATE = re.compile(r"U?P[T\d]")
MAX_GROUPS = 64  # in flight; this only bounds the search in a loop that never waits


class Instruction(NamedTuple):
    address: int
    is_conditional: bool
    opcode: str
    operands: list[str]


def disassemble(cubin):
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-sass", file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def find_races(listing):
    """Returns the instructions that, on some path through the code, overwrite the operand of a running matmul."""
    code = [
        Instruction(int(address, 16), bool(condition), opcode, operands.strip().split(", "))
        for address, condition, opcode, operands in INSTRUCTION.findall(listing)
    ]
    assert any(instruction.opcode.startswith("HGMMA") for instruction in code), "the listing was not understood"
    index_of = {instruction.address: index for index, instruction in enumerate(code)}
    races = {}

    # A state is the next instruction, and the registers of each group of running matmuls. The last group is still open.
    waiting = [(0, (frozenset(),))]
    seen = set(waiting)
    while waiting:
        index, groups = waiting.pop()
        instruction = code[index]
        if any(written_registers(instruction) & group for group in groups):
            races[index] = instruction
        groups = groups_after(instruction, groups)
        for following in successors(instruction, index, index_of):
            if following < len(code) and (following, groups) not in seen:
                seen.add((following, groups))
                waiting.append((following, groups))
    return [races[index] for index in sorted(races)]


def groups_after(instruction, groups):
    *closed, still_open = groups
    if instruction.opcode.startswith("HGMMA"):
        still_open |= registers(instruction.operands[1], count=4)  # none, if the operand is in shared memory
        if instruction.operands[-1] == "gsb0":  # this closes the group
            return (*closed[-MAX_GROUPS:], still_open, frozenset())
    elif instruction.opcode == "WARPGROUP.DEPBAR.LE":  # a wait until at most so many groups are running
        num_running = int(instruction.operands[1], 16)
        closed = closed[max(0, len(closed) - num_running) :]
    return (*closed, still_open)


def successors(instruction, index, index_of):
    may_go_on = [index + 1] if instruction.is_conditional or len(instruction.operands) > 1 else []
    if instruction.opcode.startswith("BRA"):
        return [index_of[int(instruction.operands[-1], 16)], *may_go_on]
    return may_go_on if instruction.opcode == "EXIT" else [index + 1]


def written_registers(instruction):
    """Returns the registers of the result, which is the first operand, or follows a predicate in a few opcodes."""
    name, *modifiers = instruction.opcode.split(".")
    first, *rest = instruction.operands
    result = rest[0] if name in ("SHFL", "LOP3", "ATOMG") and PREDICATE.fullmatch(first) else first
    if "128" in modifiers or (name == "LDSM" and modifiers[-1] == "4"):
        return registers(result, count=4)
    is_pair = "64" in modifiers or "WIDE" in modifiers or name == "CS2R" or (name == "LDSM" and modifiers[-1] == "2")
    return registers(result, count=2 if is_pair else 1)


def registers(operand, count):
    match = REGISTER.fullmatch(operand)
    return frozenset(range(int(match[1]), int(match[1]) + count) if match else ())
