"""The other packages' kernels, and which of them take part in a case."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import NamedTuple

from torchattn_ops.adapters import optional
from torchattn_ops.cli.benchmark.cases import Case, Variant
from torchattn_ops.cli.benchmark.contenders import Attend, Contender, Inputs, Unusable
from torchattn_ops.cli.benchmark.peers import dense, dsv4, flex, sol
from torchattn_ops.cli.environment import installed_version
from torchattn_ops.core.errors import Broken
from torchattn_ops.core.target import target_of

Bind = Callable[[ModuleType, Case, Inputs, Variant], Attend]
_FLEX = "torch.nn.attention.flex_attention"


class _Peer(NamedTuple):
    choice: str  # of --peers
    op: str
    module: str
    bind: Bind
    distribution: str | None = None  # if it is not named as the module's package is
    note: str = ""


_PEERS = (
    _Peer("sageattention", "sage", "sageattention", dense.sageattention),
    _Peer("comfy_kitchen", "sage", "comfy_kitchen", dense.kitchen_int8),
    _Peer("fa3", "sage", "fa3_fwd_interface", dense.fa3, "fa3_fwd"),
    _Peer("fa3", "sage", "fa3_fwd_interface", dense.fa3_fp8, "fa3_fwd", "FP8"),
    _Peer("fa3", "sage", "flash_attn_interface", dense.fa3, "flash_attn_3"),
    _Peer("fa3", "sage", "flash_attn_interface", dense.fa3_fp8, "flash_attn_3", "FP8"),
    _Peer("flex", "sage", _FLEX, flex.bind),
    _Peer("flex", "block_sparse", _FLEX, flex.bind),
    _Peer("sol_attn", "sol", "sol_attn", sol.sol_attn),
    _Peer("comfy_kitchen", "sol", "comfy_kitchen", sol.kitchen),
    _Peer("freetoken", "sparse_dsv4", "freetoken.kernel.triton.dsv4.sparse_attn", dsv4.freetoken),
    _Peer("flash_mla", "sparse_dsv4", "flash_mla", dsv4.flash_mla),
)
CHOICES = tuple(dict.fromkeys(peer.choice for peer in _PEERS))


def _name(peer: _Peer) -> str:
    if peer.module == _FLEX:
        return "FlexAttention"
    distribution = peer.distribution or peer.module.partition(".")[0]
    return " ".join(filter(None, [distribution, installed_version(distribution), peer.note]))


def _unusable(reason: str) -> Attend:
    raise Unusable(reason)


def peers(
    case: Case, inputs: Inputs, variant: Variant, named: Sequence[str] | None
) -> Iterator[Contender]:
    """Those that are installed, or those `named`, of which an absent one is shown as failed."""
    device = inputs[0].device
    target = target_of(device)
    # Everyone has FlexAttention, and it compiles for seconds at each shape.
    unasked = [x for x in CHOICES if x != "flex" or (case.op != "sage" and device.type == "cuda")]
    for choice in dict.fromkeys(unasked if named is None else named):
        found, absent = False, []
        for peer in _PEERS:
            if (peer.choice, peer.op) != (choice, case.op):
                continue
            module = optional.load(peer.module.partition(".")[0], target)
            if not isinstance(module, str):
                module = optional.load(peer.module, target)
            elif not isinstance(module, Broken):
                absent.append(module)
                continue
            found = True
            if isinstance(module, str):
                bind = functools.partial(_unusable, module)
            else:
                bind = functools.partial(peer.bind, module, case, inputs, variant)
            yield Contender(_name(peer), "peer", bind, variant)
        if named and absent and not found:
            yield Contender(choice, "peer", functools.partial(_unusable, absent[0]), variant)
