"""`Visibility`, through the dense backends, against float64 attention under the same mask.

The ops give only all keys or the causal ones, so these tests set a checked call's field.
"""

import dataclasses

import pytest
import torch
from support import DEVICE, assert_close, key_mask, randn

from torchattn_ops import reference
from torchattn_ops.common.visibility import Visibility
from torchattn_ops.core import routing
from torchattn_ops.ops.dense.op import SAGE

VISIBILITIES = [
    Visibility(right=0),
    Visibility(left=70, right=0),
    Visibility(left=250, right=130),
    Visibility(left=5),
    Visibility(right=0, offset=140),
    Visibility(left=0, right=0, offset=-150),  # the first queries see nothing
    Visibility(left=20, right=20, offset=300),  # nor do the last
]


def mask_of(visibility, queries, keys):
    left, right, offset = visibility
    mask = torch.ones(queries, keys, dtype=torch.bool, device=DEVICE)
    mask = mask if right is None else mask.tril(offset + right)
    return mask if left is None else mask.triu(offset - left)


@pytest.mark.parametrize("visibility", VISIBILITIES, ids=str)
def test_the_range_and_the_mask_agree(visibility):
    mask = mask_of(visibility, 300, 440)
    assert torch.equal(~visibility.hidden(torch.arange(300), torch.arange(440)), mask.cpu())
    for rows in (slice(0, 1), slice(64, 192), slice(299, 300)):
        assert [*range(440)][visibility.key_range(rows, 440)] == [*mask[rows].any(0).nonzero()]


@pytest.mark.parametrize(("precision", "padded"), [("full", False), ("int8", True)])
@pytest.mark.parametrize("visibility", VISIBILITIES, ids=str)
def test_a_backend_attends_to_the_visible_keys(backend, visibility, precision, padded):
    q, k, v = randn(1, 1, 300, 32), randn(1, 1, 440, 32), randn(1, 1, 440, 32)
    padding = key_mask(torch.arange(440) < 400) if padded else None
    call = SAGE.prepare(q, k, v, padding, precision=precision, backend=backend.name)
    served = routing.run(dataclasses.replace(call, visibility=visibility))
    mask = mask_of(visibility, 300, 440)
    assert served.backend == backend.name
    assert_close(
        served.result, reference.sage(q, k, v, mask & padding if padded else mask), precision
    )
