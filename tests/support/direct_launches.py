"""Make many calls twice: launched directly, and each through Triton's own argument inspection.

Nothing is compiled. A launch is recorded as the kernel that Triton would build, the grid and the
scalars. Run as a script, without the interpreter, it prints how many launches were direct.
"""

import random
import sys
import warnings

import torch
from triton.runtime.jit import JITFunction

import torchattn_ops
from torchattn_ops.core import target as targets
from torchattn_ops.core.registry import specs
from torchattn_ops.measure.compile.driver import compiling_for

launches, direct = [], []
HUGE = torch.empty(2**31, dtype=torch.uint8)  # AMD addresses it in 64 bits; it is hardly touched


class Built:
    def __init__(self, kernel, identity):
        self.identity = identity
        self.scalars = [not name.endswith(("_ptr", "_desc")) for name in kernel.arg_names]

    def record(self, grid, args):
        scalars = [arg for arg, wanted in zip(args, self.scalars, strict=True) if wanted]
        launches.append((self.identity, grid, scalars))

    def __getitem__(self, grid):
        return lambda *args, stream: direct.append(grid) or self.record(grid, args)


def inspect_only(kernel, *args, grid, warmup, **options):
    binder = kernel.device_caches["any"][-1]
    built = Built(kernel, (kernel.__name__, repr(binder(*args, **options)[1]), options))
    if not warmup:
        built.record(grid, args)
    return built


def laid_out(rng, *shape, dtype):
    """Mostly contiguous; else unaligned, padded, transposed, broadcast or in a huge storage."""
    form = rng.choices(
        ["plain", "unaligned", "padded", "transposed", "broadcast", "huge"], [14, 1, 1, 1, 1, 1]
    )
    if form == ["unaligned"]:
        return torch.zeros(torch.Size(shape).numel() + 1, dtype=dtype)[1:].view(shape)
    if form == ["huge"]:
        return HUGE.view(dtype)[: torch.Size(shape).numel()].view(shape)
    if form == ["padded"]:
        return torch.zeros(*shape[:-1], shape[-1] + rng.choice([3, 16]), dtype=dtype)[
            ..., : shape[-1]
        ]
    if form == ["transposed"]:
        return torch.zeros(shape[::-1], dtype=dtype).permute(*reversed(range(len(shape))))
    rows = 1 if form == ["broadcast"] else shape[0]
    return torch.zeros(rows, *shape[1:], dtype=dtype).expand(shape)


def sparse_call(rng, op, tensor, shape, options):
    length, heads = shape[1:3]
    args = [tensor(*shape) for _ in range(2 if op == "sol_blocks" else 3)]
    mask = tensor(1, 1, 1, length, dtype=torch.bool) if rng.random() < 0.3 else None
    if op == "block_sparse":
        rows, integers = -(-length // 64), rng.choice([torch.int32] * 5 + [torch.int64])
        indices = tensor(1, rng.choice([1, heads]), rows, rng.choice([1, 3, 16]), dtype=integers)
        counts = tensor(1, heads, rows, dtype=integers) if rng.random() < 0.3 else None
        options.update(summaries=rng.random() < 0.3, tensor_layout="NHD")
        return op, [*args, indices, counts, mask], options
    choice = rng.choice([{}, {"thresh_type": "exact"}, {"keep": 0.1}, {"keep": 0.5}])
    choice["grouping"] = rng.choice(["position", "position", "content"])
    return op, [*args, mask], choice | options if op == "sol" else choice


def indexer_call(rng, op, tensor, length, heads):
    integers = rng.choice([torch.int32] * 3 + [torch.int64])
    rows = (2, rng.choice([16, 17])) if rng.random() < 0.5 else (rng.choice([1, 16, 17, 5000]),)
    keys = tensor(*rows, 32, **rng.choice([{}, {}, {"dtype": torch.float8_e4m3fn}]))
    scales = tensor(*rows, dtype=torch.float32) if rng.random() < 0.3 else None
    table = tensor(1, rng.choice([1, 16, 17]), dtype=integers) if len(rows) == 2 else None
    ranges = rng.choice([None, tensor(length, dtype=integers)]), tensor(length, dtype=integers)
    args = tensor(length, heads, 32), keys, tensor(length, heads), *ranges, scales, table
    return op, args, {"topk": rng.choice([1, 16])} if op == "dsv4_indexer" else {}


def random_call(rng):
    op = rng.choice(
        [
            "sage",
            "sage",
            "sage_with_lse",
            "sage_varlen",
            "sol",
            "sol",
            "sol_blocks",
            "block_sparse",
            "sparse_dsv4",
            "sparse_dsv4_with_lse",
            "write_fp8_pages",
            "paged_attention",
            "append_to_cache",
            "dsv4_indexer",
            "dsv4_indexer_scores",
        ]
    )
    dtype = rng.choice([torch.bfloat16] * 5 + [torch.float16])
    length, heads = rng.choice([1, 16, 17, 64, 100, 130]), rng.choice([1, 2])

    def tensor(*shape, dtype=dtype):
        return laid_out(rng, *shape, dtype=dtype)

    def pages():
        size, padding, offset = rng.choice([2, 3]), rng.choice([0, 0, 1, 8]), rng.choice([0, 0, 4])
        strides = (size * 584 + padding, 584, 1)
        return torch.empty(4000, dtype=torch.uint8).as_strided((2, size, 584), strides, offset)

    if op.startswith("dsv4_indexer"):
        return indexer_call(rng, op, tensor, length, heads)
    if op in ("paged_attention", "append_to_cache"):
        cache, integers = (
            tensor(2, rng.choice([16, 17, 64]), 1, 32),
            rng.choice([torch.int32] * 3 + [torch.int64]),
        )
        table = tensor(2, rng.choice([1, 16, 17]), dtype=integers) if rng.random() < 0.5 else None
        given = cache if cache.stride(0) else cache.clone(), tensor(2, length, 1, 32)
        if op == "paged_attention":
            given = tensor(2, length, heads, 32), cache, cache
        return op, (*given, tensor(2, dtype=integers), table), {}
    if op == "write_fp8_pages":
        return op, (pages(), tensor(1, length, 512), tensor(1, length, dtype=torch.int32)), {}
    if op.startswith("sparse_dsv4"):
        dim, topk = rng.choice([512, 512, 40]), rng.choice([1, 48, 300])
        pools = [tensor(9, dim), tensor(1, dim).expand(rng.choice([5] * 5 + [2**31]), dim)]
        integers = rng.choice([torch.int32] * 5 + [torch.int64])
        counts = tensor(1, length, dtype=integers) if rng.random() < 0.3 else None
        slots = tensor(1, length, topk, dtype=integers)
        if rng.random() < 0.4:
            pools = [pages(), pages()] if dim == 512 else [tensor(2, 3, dim), tensor(3, 1, dim)]
        sink, scale = rng.choice([tensor(heads), None]), rng.choice([None] * 5 + [-0.1])
        args = (tensor(1, length, heads, dim), *pools, sink)
        if rng.random() < 0.3:
            return op, (*args, slots, topk, scale, None, slots.int(), counts), {}
        return op, (*args, slots, 1, scale, counts), {}
    options = {"precision": rng.choice(["auto"] * 4 + ["int8", "full"])}
    dim = rng.choice([64] * 5 + [40])
    if op in ("sol", "sol_blocks", "block_sparse"):
        return sparse_call(rng, op, tensor, (1, length, heads, dim), options)
    options["is_causal"] = rng.random() < 0.3
    if rng.random() < 0.2:
        options["window"] = [rng.choice([-1, 0, 1, 16, 17]) for _ in range(2)]
        options.update(
            align=rng.choice(["upper_left", "lower_right"]), softcap=rng.choice([None, 1.0])
        )
    if op == "sage_varlen":
        bounds = torch.tensor([0, length], dtype=rng.choice([torch.int32, torch.int64]))
        return op, [*(tensor(length, heads, dim) for _ in range(3)), bounds, bounds, 0, 0], options
    args = [tensor(1, heads, length, dim) for _ in range(3)]
    if rng.random() < 0.4:
        args.append(tensor(rng.choice([1, length]), length, dtype=rng.choice([torch.bool, dtype])))
    return op, args, options


def backward_of(rng, op, args, options):
    """Turn a call into one of its backward, if it has one."""
    if f"_{op}_backward" not in specs or options.get("grouping") == "content":
        return op, args, options
    grad_out, out = (laid_out(rng, *args[0].shape, dtype=args[0].dtype) for _ in range(2))
    return f"_{op}_backward", [grad_out, None, rng.choice([out, None]), *args], options


def launches_of(op, args, options):
    launches.clear()
    specs[op].function(*args, **options, backend="triton")
    return list(launches)


def main(arch):
    warnings.simplefilter("error", torchattn_ops.FallbackWarning)
    JITFunction.run = inspect_only
    real = targets.parse_target(arch)
    targets._detect = lambda device: real
    rng = random.Random(0)
    with compiling_for(arch):
        for _ in range(2500):
            call = random_call(rng)
            call = backward_of(rng, *call) if rng.random() < 0.25 else call
            expected = launches_of(*call)
            assumed = targets.assumed_targets.pop()
            assert launches_of(*call) == expected, call
            targets.assumed_targets.append(assumed)
    print(len(direct))


if __name__ == "__main__":
    main(*sys.argv[1:])
