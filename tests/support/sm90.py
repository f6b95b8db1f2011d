"""Helpers for testing the choice between the sm90 kernels and the portable ones."""

import pytest

from support import dsv4_inputs, fp8_pages
from support.rows import packed, ragged
from torchattn_ops.core import routing, sm90_check
from torchattn_ops.core.registry import specs


def dsv4_on_pages(**options):
    q, window, cmp, *rest = dsv4_inputs(b=9, h=64, d=512, topk=300)
    return [q, *(fp8_pages(pool, page_size=2, **options) for pool in (window, cmp)), *rest]


def dsv4_on_v41_rows():
    """The compressed pool's list is ragged."""
    q, window, cmp, *rest = dsv4_inputs(b=9, h=64, d=512, n_window=128, topk=128)
    slots, indptr = ragged([0, 1, 63, 64, 65, 200, 512, 0, 7])
    return [
        q,
        packed(window, 528),
        packed(cmp, 2, 288),
        *rest,
        None,
        None,
        slots,
        None,
        None,
        indptr,
    ]


def spoil(monkeypatch, change):
    """Make `change` alter the output of the sm90 kernels."""

    def spoiling(kernel_plan):
        def plan(call, target, sm90):
            launches = kernel_plan(call, target, sm90 and call.q.is_cuda)

            def spoilt(*tensors):
                result = launches(*tensors)
                change(result[0] if isinstance(result, tuple) else result)
                return result

            return spoilt if sm90 else launches

        return plan

    for call in {spec.call for spec in specs.values()}:
        monkeypatch.setattr(call, "kernel_plan", spoiling(call.kernel_plan))


@pytest.fixture(autouse=True)
def nothing_remembered():
    """Forget the failures and the passed checks that a test leaves behind."""
    yield
    routing.failures.clear()
    sm90_check._passed.clear()
