"""Read registers, spills and instruction mixes out of compiled kernels."""

from __future__ import annotations

import hashlib
import itertools
import math
import re
import subprocess
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass
class Mix:
    """Instructions by kind. A dual-issue pair counts once."""

    matrix: int = 0
    vector: int = 0
    lds: int = 0
    memory: int = 0
    barriers: int = 0
    stalls: int = 0  # waits for earlier vector results: those of dual_issue.py, and LLVM's own
    other: int = 0
    skippable: int = 0  # vector instructions behind a branch on a wave's values; not in `vector`
    products: int = 0  # that one wave's matrix instructions multiply in an iteration; 0 if unknown


@dataclass
class Code:
    """What is read from one kernel's machine code."""

    registers: int
    spills: int  # registers on AMD; on NVIDIA, the stack in 4-byte words
    matrix: int  # matrix instructions in the whole kernel
    loops: list[Mix]  # the outermost loops that hold any, or the innermost, in program order
    digest: str  # of the instructions alone, so that names and line numbers do not change it
    waves: int | None = None  # that the registers of an AMD SIMD can hold


_AMD_KINDS = {
    "matrix": r"v_(wmma|mfma|smfmac)",
    "vector": r"v_",
    "lds": r"ds_",
    "memory": r"(buffer|global|flat|scratch)_(load|store)",
    "barriers": r"s_barrier(_wait)?$",  # RDNA4 signals, and then waits
    "stalls": r"s_waitcnt_depctr",
}
_NVIDIA_KINDS = {
    "matrix": r"(UTC)?[HIQ]G?MMA",
    "lds": r"LDS|STS",
    "memory": r"LD[GL]|ST[GL]|UTMA",
    "barriers": r"BAR",
    "other": r"U|BRA|NOP|WARP|SYNCS|DEPBAR|FENCE|BSSY|BSYNC|R2UR",
    "vector": r"",
}


def _mix(names: Iterable[str], kinds: dict[str, str]) -> Mix:
    def kind(name: str) -> str:
        return next((kind for kind, start in kinds.items() if re.match(start, name)), "other")

    return Mix(**Counter(map(kind, names)))


def _number(pattern: str, text: str) -> int:
    match = re.search(pattern, text)
    if match is None:
        raise ValueError(f"the compiler's output has nothing like {pattern!r}")
    return int(match[1])


def _digest(instructions: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(map(str.strip, instructions)).encode()).hexdigest()[:16]


def _names(block: str) -> list[str]:
    return re.findall(r"(?m)^\t([a-z]\w+)", block)


def _is_skippable(block: str, previous: str, text: str) -> bool:
    """Whether the block is only arithmetic, and a wave with no lane that needs it jumps past it."""
    label = re.match(r"\.L\w+", block)
    is_guarded = _names(previous)[-1:] == ["s_cbranch_execz"] or (
        label is not None and f"s_cbranch_execnz {label[0]}\n" in text
    )
    mix = _mix(_names(block), _AMD_KINDS)
    return is_guarded and not (mix.matrix or mix.lds or mix.memory or mix.barriers)


def _products(names: Iterable[str]) -> int:
    shapes = (re.search(r"_(\d+)x(\d+)x(\d+)", name) for name in names)
    return sum(math.prod(map(int, shape.groups())) for shape in shapes if shape)


def read_amd(text: str, innermost: bool = False) -> Code:
    """Read AMDGCN assembly, in which LLVM notes the loop that each block belongs to."""
    bodies: dict[str | None, list[str]] = defaultdict(list)
    outer: dict[str, str] = {}
    skippable: Counter[str | None] = Counter()
    blocks = re.split(r"(?m)^(?=\.LBB|; %bb\.)", text)
    for previous, block in itertools.pairwise(["", *blocks]):
        loop = None
        if match := re.search(r"in Loop: Header=(\w+)", block):
            loop = match[1]
        elif "Loop Header" in block and (match := re.match(r"\.L(\w+)", block)):
            loop = match[1]
            if not innermost and (parent := re.search(r"Parent Loop (\w+) Depth=1", block)):
                outer[loop] = parent[1]
        if loop and _is_skippable(block, previous, text):
            skippable[outer.get(loop, loop)] += _mix(_names(block), _AMD_KINDS).vector
        else:
            bodies[loop] += _names(block)
    for loop, parent_loop in outer.items():
        bodies[parent_loop] += bodies.pop(loop)
    mixes = {loop: _mix(names, _AMD_KINDS) for loop, names in bodies.items()}
    for loop, mix in mixes.items():
        mix.skippable = skippable[loop]
        mix.products = 0 if loop in outer.values() else _products(bodies[loop])
    return Code(
        _number(r"\.vgpr_count:\s+(\d+)", text),
        _number(r"\.vgpr_spill_count:\s+(\d+)", text),
        sum(mix.matrix for mix in mixes.values()),
        [mix for loop, mix in mixes.items() if loop and mix.matrix],
        _digest(re.findall(r"(?m)^(?:\t[a-z][^;\n]*|\.LBB\w+:)", text)),
        waves=_number(r"; Occupancy: (\d+)", text),
    )


def read_nvidia(cuobjdump: str, cubin: str, innermost: bool = False) -> Code:
    """Disassemble a cubin, in which a loop is a branch backwards."""
    text = subprocess.check_output([cuobjdump, "-res-usage", "-sass", cubin], text=True)
    found = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?\w+\s+)?([A-Z][\w.]*)([^;]*);", text)
    code = [(int(address, 16), name, operands) for address, name, operands in found]
    last_exit = max(address for address, name, _ in code if name.startswith("EXIT"))
    ranges = [
        range(int(target[1], 16), address + 1)
        for address, name, operands in code
        # What follows the last exit is out-of-line code that jumps back, not a loop.
        if name.startswith("BRA") and address < last_exit
        if (target := re.search(r"0x([0-9a-f]+)", operands))
    ]
    loops = {body: _mix((n for at, n, _ in code if at in body), _NVIDIA_KINDS) for body in ranges}
    loops = {body: mix for body, mix in loops.items() if mix.matrix}

    def is_hidden(body: range, by: range) -> bool:
        inner, outer = (by, body) if innermost else (body, by)
        return inner.start in outer and inner.stop < outer.stop

    return Code(
        _number(r"REG:(\d+)", text),
        _number(r"STACK:(\d+)", text) // 4,
        _mix((name for _, name, _ in code), _NVIDIA_KINDS).matrix,
        [mix for body, mix in loops.items() if not any(is_hidden(body, other) for other in loops)],
        _digest(re.findall(r"/\* (0x[0-9a-f]{16}) \*/", text)),
    )
