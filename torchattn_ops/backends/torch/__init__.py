"""The ops in plain PyTorch, in memory linear in the length. This backend serves every call."""

from __future__ import annotations

from ...calls import BlockSparseCall, Call, Result, SageCall, SolBlocksCall, SolCall, WritePagesCall
from ...target import Target
from .block_sparse import block_sparse
from .dsv4 import sparse_dsv4
from .pages import write_fp8_pages
from .sage import sage
from .sol import sol, sol_blocks


def refusal(call: Call, target: Target, named: bool) -> str | None:
    return None


def run(call: Call, target: Target) -> Result:
    if isinstance(call, SageCall):
        return sage(call, call.precision_on(target))
    if isinstance(call, SolBlocksCall):
        return sol_blocks(call)
    if isinstance(call, BlockSparseCall):
        return block_sparse(call, call.precision_on(target))
    if isinstance(call, SolCall):
        return sol(call, call.precision_on(target))
    if isinstance(call, WritePagesCall):
        write_fp8_pages(call)
        return ()
    return sparse_dsv4(call)
