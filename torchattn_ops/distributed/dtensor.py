"""The ops on DTensors. This module is imported when the program imports DTensor.

Attention is independent across the batch and across heads, so those shards are served where they
are. Any other placement is first turned into one of them, which for tokens is Ulysses attention.
A backward is split as its forward was.

The rules are kernels rather than `register_sharding` strategies: DTensor caches a strategy without
regard to `tensor_layout`, and expands it one mesh dimension at a time, so it cannot check that the
KV heads divide among all the ranks that share them.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from torchattn_ops.core import gradients
from torchattn_ops.core._compat import context_parallel
from torchattn_ops.core._compat.torch import argument_names
from torchattn_ops.core.errors import ArgumentError
from torchattn_ops.core.registry import refuse_context_parallel, specs
from torchattn_ops.core.spec import OpSpec, Result, Splits


def _choose_splits(inputs: dict[str, DTensor], dims: dict[str, Splits]) -> list[str | None]:
    """Choose "batch", "heads" or "queries" for each mesh dimension; None replicates the work."""
    q = inputs["q"]
    splits: list[str | None] = []

    def keeps_groups_whole(ranks: int) -> bool:
        """Whether each rank's query heads would find their KV heads on that rank."""
        if "heads" not in dims.get("k", {}):
            return True
        dim = dims["k"]["heads"]
        for earlier, way in enumerate(splits):
            ranks *= q.device_mesh.size(earlier) if way == "heads" else 1
        return q.shape[dim] == inputs["k"].shape[dim] or inputs["k"].shape[dim] % ranks == 0

    for mesh_dim in range(q.device_mesh.ndim):
        placed = {name: tensor.placements[mesh_dim] for name, tensor in inputs.items()}
        ways = [
            way for name in inputs for way, dim in dims[name].items() if placed[name] == Shard(dim)
        ]
        if not all(placement.is_replicate() for placement in placed.values()):
            ways += ["heads", "batch"]
        if not keeps_groups_whole(q.device_mesh.size(mesh_dim)):
            ways = [way for way in ways if way != "heads"]
        splits.append(next((way for way in ways if way in dims["q"]), None))
    return splits


def _placements(dims: Splits, splits: list[str | None]) -> list[Placement]:
    return [Shard(dims[way]) if way in dims else Replicate() for way in splits]


def _wrap(local: Tensor, like: Tensor, mesh: Any, placements: Sequence[Placement]) -> DTensor:
    """Make a DTensor with `like`'s shape and strides, whose shard has the same order in memory."""
    order = like.dim_order()
    local = local.permute(order).contiguous().permute([order.index(d) for d in range(like.ndim)])
    return DTensor.from_local(local, mesh, placements, shape=like.shape, stride=like.stride())


def _moved(
    local: Tensor, like: Tensor, mesh: Any, ours: list[Placement], wanted: list[Placement]
) -> DTensor:
    """`_wrap` a shard that is placed as `ours` says, and reshard it as `wanted` says."""
    tensor = _wrap(local, like, mesh, ours)
    if wanted == ours:
        return tensor
    return _wrap(tensor.redistribute(mesh, wanted).to_local(), like, mesh, wanted)


def _gradient_placements(
    of: DTensor, dims: Splits, splits: list[str | None]
) -> tuple[list[Placement], list[Placement]]:
    """Return how the ranks' gradients of an input are placed, and how autograd should get them.

    Ranks that split the work but read the same input each have a term of its gradient. The sum of
    a replicated input's terms is left for whoever needs it, as DTensor's own rules do.
    """
    ours = [
        Partial() if way is not None and way not in dims else placement
        for way, placement in zip(splits, _placements(dims, splits), strict=True)
    ]
    wanted = [
        theirs if type(theirs) is Shard else Replicate() if theirs.is_partial() else own
        for theirs, own in zip(of.placements, ours, strict=True)
    ]
    return ours, wanted


def _check_inputs(spec: OpSpec, inputs: dict[str, Any]) -> None:
    mesh = next(tensor.device_mesh for tensor in inputs.values() if isinstance(tensor, DTensor))
    for name, tensor in inputs.items():
        if not isinstance(tensor, DTensor):
            raise ArgumentError(
                f"{name} is a plain tensor beside DTensors, so it could be a shard or the whole; "
                f"say which with DTensor.from_local({name}, mesh, placements)"
            )
        if tensor.device_mesh != mesh:
            first = next(iter(inputs))
            raise ArgumentError(
                f"{name} is on another device mesh than {first}; put them on one mesh"
            )
    refuse_context_parallel(spec)


def _refuse_balanced_tokens(op: str, q: DTensor, dims: Splits) -> None:
    """Raise under torch's context parallelism, whose token order a DTensor does not record."""
    tokens = any(isinstance(p, Shard) and p.dim not in dims.values() for p in q.placements)
    if tokens and context_parallel.is_on():
        raise RuntimeError(
            f"rocmattn::{op} got tokens sharded by torch's context parallelism, which may have "
            "reordered them. Call scaled_dot_product_attention here."
        )


@torch.no_grad()
def _attend(
    spec: OpSpec, cls: type, op: Any, types: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> Result:
    """Reshard the inputs, run the op on this rank's shards, and shard the result as q is.

    A gradient is sharded as its input is.
    """
    given = dict(zip(argument_names(op), args, strict=False))
    inputs: dict[str, Any] = {key: arg for key, arg in given.items() if isinstance(arg, Tensor)}
    _check_inputs(spec, inputs)
    q, mesh = inputs["q"], inputs["q"].device_mesh

    # Errors must be about the whole tensors, and be raised on every rank before any exchange.
    whole = {
        key: torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
        for key, tensor in inputs.items()
    }
    expected = spec.prepare(*{**given, **whole}.values(), **kwargs).new_result()

    layout = spec.layout(kwargs)
    dims = {key: spec.splits(key, tensor, layout) for key, tensor in inputs.items()}
    if "grad_out" not in inputs:
        _refuse_balanced_tokens(spec.name, q, dims["q"])
    splits = _choose_splits({k: x for k, x in inputs.items() if k not in gradients.LEADING}, dims)
    shards = {
        key: tensor.detach().redistribute(mesh, _placements(dims[key], splits)).to_local()
        for key, tensor in inputs.items()
    }
    result = op(*{**given, **shards}.values(), **kwargs)

    def finish(key: str, local: Tensor, like: Tensor) -> DTensor:
        if (name := key.removeprefix("grad_")) != key:
            if name not in inputs:  # the empty gradient of an absent sink
                return _wrap(local, like, mesh, [Replicate()] * mesh.ndim)
            return _moved(
                local, like, mesh, *_gradient_placements(inputs[name], dims[name], splits)
            )
        placements = _placements(spec.splits(key, like, layout), splits)
        if not like.is_floating_point():  # lists of blocks stay where they were made
            return _wrap(local, like, mesh, placements)
        # The result is placed as q is. The LSE has q's first three dimensions, heads first.
        moved = (0, 1, 2, 3) if key == "out" else (0, 1, 2) if layout == "HND" else (0, 2, 1)
        wanted = [
            Shard(moved[theirs.dim]) if type(theirs) is Shard and theirs.dim < like.ndim else ours
            for theirs, ours in zip(q.placements, placements, strict=True)
        ]
        return _moved(local, like, mesh, placements, wanted)

    if isinstance(expected, tuple):
        return tuple(map(finish, spec.results, result, expected))
    return finish("out", result, expected)


@torch.no_grad()
def _write(
    spec: OpSpec, cls: type, op: Any, types: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> None:
    """Run an op that writes in place. Each rank makes the whole write, to its own replica."""
    inputs = dict(zip(argument_names(op), args, strict=False))
    _check_inputs(spec, inputs)
    (name, written), *others = inputs.items()
    if not all(placement.is_replicate() for placement in written.placements):
        raise ArgumentError(f"{name} must be replicated on every rank, got {written.placements}")
    op(written.to_local(), *(tensor.full_tensor() for _, tensor in others), **kwargs)


def _no_backward(cls: type, op: Any, types: Any, args: Sequence[Any], kwargs: Any) -> Tensor:
    grad, mesh = args[0], args[0].device_mesh
    with torch.no_grad():
        return DTensor.from_local(op(grad.to_local(), *args[1:]), mesh, [Replicate()] * mesh.ndim)


for _spec in specs.values():
    _kernel = functools.partial(_attend if _spec.results else _write, _spec)
    torch.library.register_torch_dispatch(f"rocmattn::{_spec.name}", DTensor, _kernel)
torch.library.register_torch_dispatch("rocmattn::_no_backward", DTensor, _no_backward)
