"""Plans: one workspace, launches that are replayed, and the fused launch of a short call."""

import gc
import weakref

import pytest
import torch
from support import DEVICE, ROOT, dsv4_inputs, qkv, randn
from support.plans import kernels_in, plan_of
from torch.utils._python_dispatch import TorchDispatchMode

from torchattn_ops.core.target import target_of
from torchattn_ops.testing import override_limits

pytest.importorskip("triton")
from torchattn_ops.core.plan import Plan


def test_scratch_is_aligned_and_reused_only_after_its_scope():
    plan = Plan("a test", [randn(1)], target_of(DEVICE))
    kept = plan.scratch(torch.float32, 3)
    with plan.scope():
        first, second = plan.scratch(torch.int8, 300), plan.scratch(torch.int8, 1)
    later = plan.scratch(torch.int16, 2, 5)
    assert [x.offset for x in (kept, first, second, later)] == [0, 256, 768, 256]
    assert plan.workspace_bytes == 1024


class Allocations(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += "empty" in func.__name__
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    ("op", "options"), [("sage", {}), ("sol", {}), ("sol", {"grouping": "content"})]
)
def test_a_run_allocates_a_workspace_and_its_output(triton_backend, monkeypatch, op, options):
    inputs = qkv(1, 1, 130, 32)
    plan = plan_of(op, *inputs, tensor_layout="HND", **options)
    monkeypatch.setattr(plan, "run_through_triton", lambda tensors: None)  # it allocates too
    with Allocations() as allocations:
        plan(*inputs)
    assert allocations.count == 2


@pytest.mark.parametrize("op", ["sage", "sol", "sparse_dsv4"])
def test_a_repeated_call_reads_its_own_tensors_and_keeps_none(backend, op):
    def inputs():
        return dsv4_inputs() if op == "sparse_dsv4" else qkv(1, 70, 2, 32)

    options = {} if op == "sparse_dsv4" else {"precision": "int8", "tensor_layout": "NHD"}
    first = inputs()
    backend.check(op, *first, **options)
    alive = [weakref.ref(x) for x in first if isinstance(x, torch.Tensor)]
    del first
    gc.collect()
    assert not any(tensor() is not None for tensor in alive)
    backend.check(op, *inputs(), **options)


SHORT = {
    "sage": lambda q, k, v: ("sage_with_lse", (q, k, v), {}),
    "causal": lambda q, k, v: ("sage", (q[:, :, :300], k, v), {"is_causal": True}),
    "masked": lambda q, k, v: ("sage", (q, k, v, randn(1, 1, 1, 400) > -1), {}),
    "sol": lambda q, k, v: ("sol", (q, k, v), {}),
    "content": lambda q, k, v: (
        "sol",
        (q, k, v, randn(1, 1, 1, 400) > -1),
        {"grouping": "content"},
    ),
}


@pytest.mark.parametrize("precision", ["int8", "int8_int8", "auto"])
@pytest.mark.parametrize("case", SHORT)
def test_fusing_the_preparation_changes_no_bit(triton_backend, case, precision):
    dim = 128 if DEVICE.type == "cuda" else 32
    op, args, options = SHORT[case](
        randn(1, 2, 400, dim), *(x + 1 for x in qkv(1, 2, 400, dim)[:2])
    )
    options.update(precision=precision, tensor_layout="HND")
    fused, kernels = triton_backend(op, *args, **options), kernels_in(plan_of(op, *args, **options))
    with override_limits(fused_keys=0):
        torch.testing.assert_close(triton_backend(op, *args, **options), fused, rtol=0, atol=0)
        apart = kernels_in(plan_of(op, *args, **options))
    assert "calibrate_and_quantise_kernel" in kernels and len(apart) == len(kernels) + 1


def test_a_kernel_that_may_start_early_waits_first():
    """With PDL and no wait, a kernel would read what the one before it has yet to write."""
    kernels = [
        kernel.partition("\n\n\n")[0]
        for path in (ROOT / "torchattn_ops").rglob("*.py")
        for kernel in path.read_text(encoding="utf-8").split("\n@kernel(")[1:]
    ]
    early = [kernel for kernel in kernels if "pdl=True" in kernel.partition("\n")[0]]
    assert early and early == [kernel for kernel in kernels if "pdl_wait()" in kernel]


def with_promotions(queries=130, keys=700):
    """One tile of keys is promoted, and the last queries are promoted whole."""
    q, k, v = randn(1, 1, queries, 32), *qkv(1, 1, keys, 32)[:2]
    k[:, :, 200] *= 30
    q[:, :, 128:] *= 30
    return q, k, v


def packed(*bounds):
    q, k, v = (x[0].transpose(0, 1) for x in with_promotions(300))
    return q, k, v, *(torch.tensor(each, device=DEVICE) for each in bounds), 300, 700


HND = {"tensor_layout": "HND"}
ON_USED_MEMORY = {
    "a sequence with no keys": lambda: ("sage_varlen", packed([0, 64, 128], [0, 700, 700]), {}),
    "rows in no sequence": lambda: ("sage_varlen", packed([5, 5, 70], [0, 9, 600]), {}),
    "causal": lambda: ("sage_with_lse", with_promotions(400, 400), {"is_causal": True}),
    "no visible key": lambda: (
        "sage_with_lse",
        (*with_promotions(), torch.arange(700, device=DEVICE) >= 150),
        {"is_causal": True},
    ),
    "sol": lambda: ("sol", with_promotions(), {"keep": 0.3, **HND}),
    "content": lambda: ("sol", with_promotions(), {"keep": 0.3, "grouping": "content", **HND}),
    "an empty list": lambda: (
        "block_sparse",
        (*with_promotions(), torch.tensor([[[[3, 1], [-1, -1], [0, 3]]]], device=DEVICE)),
        {},
    ),
}


@pytest.mark.parametrize("kernels", ["hopper_backend", "triton_backend"])
@pytest.mark.parametrize("case", ON_USED_MEMORY)
@pytest.mark.kernel
def test_what_the_workspace_held_changes_no_bit(request, monkeypatch, case, kernels):
    """The second word is NaN in every float format, and a positive flag or index."""
    backend, (op, args, options) = request.getfixturevalue(kernels), ON_USED_MEMORY[case]()
    words = [0, 0x7FC07FC0, 1]

    def allocator(example):
        def empty(shape, strides, dtype):
            x = example.new_empty_strided(shape, strides, dtype=dtype)
            if dtype == torch.uint8:
                x.view(torch.int32).fill_(words.pop())
            return x

        return empty

    monkeypatch.setattr("torchattn_ops.core.plan.allocator", allocator)
    *others, clean = (backend(op, *args, **options) for _ in range(3))
    assert not words
    torch.testing.assert_close(others, [clean, clean], rtol=0, atol=0)
