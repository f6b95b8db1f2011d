"""Compile a call for an RDNA3 chip, and look at the code objects that the driver is given.

Run as a script, without the interpreter and with the chip's name. For each kernel it prints the
pairs that LLVM left exposed, and the waits that were added in front of pairs.
"""

import itertools
import json
import re
import struct
import sys

import torch
import triton
import triton.language as tl

import torchattn_ops
from torchattn_ops.core._compat.triton import cached_file
from torchattn_ops.measure.compile import driver

WAIT, VOPD = 0xBF880FFF, 0b110010  # s_waitcnt_depctr 0xfff, and the top bits of a pair


def waits_before_pairs(elf):
    words = struct.unpack(f"<{len(elf) // 4}I", elf[: len(elf) // 4 * 4])
    return sum(a == WAIT and b >> 26 == VOPD for a, b in itertools.pairwise(words))


def sources(half):
    """Of one half of a pair: the numbers of its first and second VGPR source, or None."""
    first, *others = [re.fullmatch(r"v(\d+)", name) for name in half.replace(",", " ").split()[2:]]
    return [found and int(found[1]) for found in (first, next(filter(None, others), None))]


def exposed_pairs(assembly):
    count, lines = 0, [line.split(";")[0].strip() for line in assembly.splitlines()]
    for previous, line in itertools.pairwise(lines):
        if line.startswith("v_dual") and not re.search(r"depctr (0xfff|\w+vdst\(0\))$", previous):
            ports = zip(*map(sources, line.split("::")), strict=True)
            count += any(None not in (x, y) and x != y and (x - y) % 2 == 0 for x, y in ports)
    return count


@triton.jit
def somebody_elses_kernel(x_ptr, y_ptr):
    at = tl.arange(0, 1024)
    x, y = tl.load(x_ptr + at), tl.load(y_ptr + at)
    tl.store(x_ptr + at, tl.exp2(x * y) * x + tl.sum(x * x, 0) * y)


def main(arch):
    found, compiled = [], {}
    describe, load = driver._Driver.launcher_cls, driver._Driver.load_binary

    def launcher_cls(self, source, metadata):
        for stage in ("amdgcn", "hsaco"):
            with open(cached_file(source, metadata, stage), "rb") as file:
                compiled[stage] = file.read()
        return describe(self, source, metadata)

    def load_binary(self, name, elf, *others):
        added = waits_before_pairs(elf) - waits_before_pairs(compiled["hsaco"])
        found.append([name, exposed_pairs(compiled["amdgcn"].decode()), added])
        return load(self, name, elf, *others)

    driver._Driver.launcher_cls, driver._Driver.load_binary = launcher_cls, load_binary
    q = torch.empty(1, 1, 200, 32, dtype=torch.float16)
    with driver.compiling_for(arch):
        torchattn_ops.sage(q, q, q, backend="triton")
        somebody_elses_kernel[1,](torch.empty(1024), torch.empty(1024), num_warps=1)
    print(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
