"""Make each op's launches through Triton's real HIP driver and launcher, on hip_stub.c.

Each launch is made as the package makes it, and again by Triton from the same tensors. The stub
must get the same code object, geometry, stream and argument bytes. Run as a script, without the
interpreter and with a folder to build in, it prints how many launches of each op were direct.
"""

import collections
import ctypes
import json
import os
import re
import struct
import subprocess
import sys
import warnings
from ctypes import CFUNCTYPE, POINTER, c_uint, c_void_p
from pathlib import Path
from typing import NamedTuple

import torch
from triton.backends.amd import driver as hip

import torchattn_ops
from torchattn_ops.core import target as targets
from torchattn_ops.core._compat.triton import active_driver, launch_hooks
from torchattn_ops.core.launch import Launch
from torchattn_ops.core.limits import triton_is_tested
from torchattn_ops.core.plan import Plan

DIM = 32
# In a code object's MessagePack notes, the size of each argument that the launcher must pass.
ARGUMENT = re.compile(rb"\xa5\.size(.)\xab\.value_kind.(?:by_value|global_buffer)", re.DOTALL)


class Received(NamedTuple):
    function: int
    geometry: list[int]  # the grid, the threads, and the bytes of LDS
    stream: int
    arguments: list[bytes]


class Stub:
    def __init__(self, folder):
        path = os.environ["TRITON_LIBHIP_PATH"] = str(Path(folder, "libamdhip64.so"))
        source, headers = Path(__file__).with_name("hip_stub.c"), Path(hip.__file__).parent
        build = [os.environ.get("CC", "cc"), "-shared", "-fPIC", f"-I{headers / 'include'}"]
        subprocess.run([*build, source, "-o", path], check=True)
        library = ctypes.CDLL(path)
        self.sizes, self.received, self.stream = {}, [], 0
        self.pointers_checked = ctypes.c_int.in_dll(library, "pointers_checked")
        launch_type = CFUNCTYPE(None, c_void_p, POINTER(c_uint), c_void_p, POINTER(c_void_p))
        self.callbacks = {
            "on_load": CFUNCTYPE(c_void_p, c_void_p)(self.on_load),
            "on_launch": launch_type(self.on_launch),
        }
        for name, callback in self.callbacks.items():
            c_void_p.in_dll(library, name).value = ctypes.cast(callback, c_void_p).value

    def on_load(self, image):
        (sections_at,) = struct.unpack_from("<Q", ctypes.string_at(image, 64), 0x28)  # of the ELF
        function = len(self.sizes) + 1
        self.sizes[function] = [*map(ord, ARGUMENT.findall(ctypes.string_at(image, sections_at)))]
        return function

    def on_launch(self, function, geometry, stream, arguments):
        values = [ctypes.string_at(arguments[i], n) for i, n in enumerate(self.sizes[function])]
        self.received.append(Received(function, geometry[:7], stream, values))

    def receive(self, run, *arguments):
        """The launches that arrive, and whether they came without Triton's inspection."""
        self.pointers_checked.value = 0
        run(*arguments)
        received, self.received = self.received, []
        return received, self.pointers_checked.value == 0

    def driver(self):
        driver = hip.HIPDriver()  # it would ask torch for these two
        driver.get_current_device = lambda: 0
        driver.get_current_stream = lambda device: self.stream
        return driver


def compare_every_launch(stub):
    """Returns two lists, to which each launch and each compilation is added."""
    replay, load, launches, loads = Plan.replay, Launch.load, [], []

    def run_both_ways(plan, tensors):
        stub.stream += 2**32 + 8  # a launcher must not keep the stream of its first launch
        ours, is_direct = stub.receive(replay, plan, tensors)
        tritons, also_direct = stub.receive(plan.run_through_triton, tensors)
        assert is_direct and not also_direct and ours == tritons, f"{ours}\n{tritons}"
        assert all(each.stream == stub.stream and len(each.arguments) > 4 for each in ours)
        launches.extend(ours)

    Plan.replay = run_both_ways
    Launch.load = lambda *arguments: loads.append(arguments[0]) or load(*arguments)
    return launches, loads


def calls(length, storage_bytes):
    """A call of each op. One of its tensors is in a storage of that size, which is not touched."""

    def new(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype)

    def stored(*shape, dtype=torch.bfloat16):
        size = torch.Size(shape).numel() * dtype.itemsize
        return new(storage_bytes, dtype=torch.uint8)[:size].view(dtype).view(shape)

    q, k, v = new(1, length, 2, DIM), new(1, length, 2, DIM), stored(1, length, 2, DIM)
    nhd, bounds = {"tensor_layout": "NHD"}, torch.tensor([0, 9, length], dtype=torch.int32)
    blocks = new(1, 2, -(-length // 64), 16, dtype=torch.int32)
    slots, pages = new(1, length, 48, dtype=torch.int32), stored(2, 2, 584, dtype=torch.uint8)
    dsv4 = new(1, length, 16, 64), new(length, 64), stored(length, 64), new(16), slots, 16
    cache, lengths = stored(1, length, 2, 64), new(1, dtype=torch.int32)
    indexer = new(1, 16, 64), stored(length, 64), new(1, 16), None, lengths
    return {
        "paged_attention": ((new(1, 1, 4, 64), cache, cache, lengths), {}),
        "dsv4_indexer": (indexer, {"topk": 16}),
        "dsv4_indexer_scores": (indexer, {}),
        "append_to_cache": ((cache, new(1, length, 2, 64), lengths), {}),
        "sage": ((q, k, v), {**nhd, "scale": 1 / length}),
        "sage_with_lse": ((q, k, v), nhd),
        "sage_varlen": ((q[0], k[0], v[0], bounds, bounds, length, length), {}),
        "sol": ((q, k, v), {"tau": length / 100}),
        "sol_blocks": ((q, v), {}),
        "block_sparse": ((q, k, v, blocks), nhd),
        "sparse_dsv4": (dsv4, {}),
        "sparse_dsv4_with_lse": (dsv4, {}),
        "write_fp8_pages": ((pages, new(length, 512), new(length, dtype=torch.int32)), {}),
    }


# These take both sides of 2 GiB. The others launch the same kernels, and compiling is the cost.
ON_BOTH_SIDES = ("sage", "sol", "sparse_dsv4", "write_fp8_pages")
UNDER, OVER = 2**31 - 1, 2**31


def main(folder, *ops):
    warnings.simplefilter("error", torchattn_ops.FallbackWarning)
    stub, target = Stub(folder), targets.parse_target("gfx1201")
    targets._detect = lambda device: target  # an assumed target is never launched directly
    (launches, loads), counts = compare_every_launch(stub), collections.Counter()

    def call(op, length, storage_bytes):
        """Whether every kernel was already known."""
        args, options = calls(length, storage_bytes)[op]
        launches.clear(), loads.clear()
        getattr(torchattn_ops, op)(*args, **options, backend="triton")
        counts[op] += len(launches)
        return not loads

    with active_driver(stub.driver()):
        for op in ops or calls(1, UNDER):
            storages = (UNDER, OVER) if op in ON_BOTH_SIDES else (UNDER,)
            for size in storages:
                assert not call(op, 70, size), op
            for size in storages:
                assert call(op, 70, size), op
                for length in (100, 128):
                    assert call(op, length, size) or not triton_is_tested(), (op, length)
            described = []  # a profiler's hook sends direct launches another way
            launch_hooks().add(described.append)
            assert call(op, 70, UNDER) and len(described) == 2 * len(launches), op
            launch_hooks().remove(described.append)
    print(json.dumps(counts))


if __name__ == "__main__":
    main(*sys.argv[1:])
