"""The other packages' kernels, and which of them take part in a case."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import NamedTuple

import torch

from torchattn_ops.adapters import optional
from torchattn_ops.core.errors import Broken
from torchattn_ops.core.target import target_of
from torchattn_ops.measure.bench import peer_calls as calls
from torchattn_ops.measure.cases import Case, Inputs
from torchattn_ops.measure.contenders import PEER, Attend, Contender, Refused, Unusable
from torchattn_ops.measure.environment import installed_version

Bind = Callable[[ModuleType, Case, Inputs], Attend]
_FLEX, _SDPA = "torch.nn.attention.flex_attention", "torch.nn.attention"
_OF_TORCH = {_FLEX: "FlexAttention", _SDPA: "SDPA flash"}  # only these are timed with a backward


class _Peer(NamedTuple):
    choice: str  # the value of --peers that names it
    op: str
    module: str
    bind: Bind
    distribution: str | None = None  # if it is not named as the module's package is
    note: str = ""


_PEERS = (
    _Peer("sdpa_flash", "sage", _SDPA, calls.sdpa_flash),
    _Peer("sageattention", "sage", "sageattention", calls.sageattention),
    _Peer("comfy_kitchen", "sage", "comfy_kitchen", calls.kitchen_int8),
    _Peer("fa3", "sage", "fa3_fwd_interface", calls.fa3, "fa3_fwd"),
    _Peer("fa3", "sage", "fa3_fwd_interface", calls.fa3_fp8, "fa3_fwd", "FP8"),
    _Peer("fa3", "sage", "flash_attn_interface", calls.fa3, "flash_attn_3"),
    _Peer("fa3", "sage", "flash_attn_interface", calls.fa3_fp8, "flash_attn_3", "FP8"),
    _Peer("fa3", "paged_attention", "fa3_fwd_interface", calls.fa3_cached, "fa3_fwd"),
    _Peer("fa3", "paged_attention", "flash_attn_interface", calls.fa3_cached, "flash_attn_3"),
    _Peer("flex", "sage", _FLEX, calls.flex),
    _Peer("flex", "block_sparse", _FLEX, calls.flex),
    _Peer("sol_attn", "sol", "sol_attn", calls.sol_attn),
    _Peer("comfy_kitchen", "sol", "comfy_kitchen", calls.kitchen_sol),
    _Peer("freetoken", "sparse_dsv4", "freetoken.kernel.triton.dsv4.sparse_attn", calls.freetoken),
    _Peer("freetoken", "dsv4_indexer", "freetoken.attention.dsv4_indexer", calls.freetoken_indexer),
    _Peer("flash_mla", "sparse_dsv4", "flash_mla", calls.flash_mla),
)
CHOICES = tuple(dict.fromkeys(peer.choice for peer in _PEERS))


def _name(peer: _Peer) -> str:
    if peer.module in _OF_TORCH:
        return _OF_TORCH[peer.module]
    distribution = peer.distribution or peer.module.partition(".")[0]
    return " ".join(filter(None, [distribution, installed_version(distribution), peer.note]))


def _unusable(reason: str, case: Case, inputs: Inputs) -> Attend:
    raise Unusable(reason)


def _refused(reason: str, case: Case, inputs: Inputs) -> Attend:
    raise Refused(reason)


def _is_default(choice: str, case: Case, device: torch.device) -> bool:
    """Whether the peer takes part without being named."""
    if choice == "flex":  # everyone has it, and it compiles for seconds at each shape
        return case.op != "sage" and device.type == "cuda"
    return case.backward == (choice == "sdpa_flash")


def peers(case: Case, device: torch.device, named: Sequence[str] | None) -> Iterator[Contender]:
    """Yield the installed peers, or those `named`. A named one that is absent fails to bind."""
    if case != case.like_sdpa():  # no peer is given a window or a cap
        return
    target = target_of(device)
    defaults = [x for x in CHOICES if _is_default(x, case, device)]
    for choice in dict.fromkeys(defaults if named is None else named):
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
            elif case.backward and peer.module not in _OF_TORCH:
                bind = functools.partial(_refused, "the benchmark calls only its forward")
            else:
                bind = functools.partial(peer.bind, module)
            yield Contender(_name(peer), PEER, bind_peer=bind)
        if named and absent and not found:
            yield Contender(choice, PEER, bind_peer=functools.partial(_unusable, absent[0]))
