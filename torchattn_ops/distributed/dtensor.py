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
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from torchattn_ops.core import gradients
from torchattn_ops.core._compat import context_parallel
from torchattn_ops.core._compat.torch import argument_names
from torchattn_ops.core.errors import ArgumentError
from torchattn_ops.core.registry import refuse_context_parallel, specs
from torchattn_ops.core.spec import OpSpec, Result, Splits

# For the layouts in which the LSE has q's dimensions in another order: where it has each.
_IN_LSE = {"NHD": (0, 2, 1), "THD": (1, 0)}


def _choose_splits(inputs: dict[str, DTensor], dims: dict[str, Splits]) -> list[str | None]:
    """Choose "batch", "heads" or "queries" for each mesh dimension; None replicates the work."""
    q, keys = inputs["q"], "k_cache" if "k_cache" in inputs else "k"
    splits: list[str | None] = []

    def keeps_groups_whole(ranks: int) -> bool:
        """Whether each rank's query heads would find their KV heads on that rank."""
        if "heads" not in dims.get(keys, {}):
            return True
        kv_heads = inputs[keys].shape[dims[keys]["heads"]]
        for earlier, way in enumerate(splits):
            ranks *= q.device_mesh.size(earlier) if way == "heads" else 1
        return q.shape[dims["q"]["heads"]] == kv_heads or kv_heads % ranks == 0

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


def _wrap(local: Tensor, like: Tensor, mesh: Any, placements: Sequence[Placement]) -> DTensor:
    """Make a DTensor with `like`'s shape and strides, whose shard has the same order in memory."""
    order = like.dim_order()
    local = local.permute(order).contiguous().permute([order.index(d) for d in range(like.ndim)])
    return DTensor.from_local(local, mesh, placements, shape=like.shape, stride=like.stride())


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


def _resharded(tensor: DTensor, placements: list[Placement]) -> DTensor:
    if list(tensor.placements) == placements:
        return tensor
    moved = tensor.redistribute(placements=placements)
    if any(placement.is_partial() for placement in tensor.placements):
        # This step's backward sums a Partial gradient, which the one above may take for the whole.
        return moved.redistribute(placements=placements)
    return moved


class _Work(NamedTuple):
    """A checked call, and how the ranks split it."""

    spec: OpSpec
    layout: str
    splits: list[str | None]
    given: dict[str, Any]  # its positional arguments, by name
    expected: tuple[Tensor, ...]  # its whole results, on the meta device

    def placements(self, name: str, tensor: Tensor) -> list[Placement]:
        """Where an argument or a result lies while the op runs.

        Ranks that split the work but read the same input each have a term of its gradient.
        """
        dims = self.spec.splits(name, tensor, self.layout)
        if name.startswith("grad_") and name in self.spec.results:
            if self.given.get(name.removeprefix("grad_")) is None:  # an absent sink's is empty
                return [Replicate()] * len(self.splits)
            return [
                Shard(dims[way]) if way in dims else Partial() if way else Replicate()
                for way in self.splits
            ]
        return [Shard(dims[way]) if way in dims else Replicate() for way in self.splits]

    def run(self, attend: Callable[..., Any]) -> Result:
        """Reshard the inputs, call `attend` on those DTensors, and shard its results as q is."""
        args = (
            _resharded(arg, self.placements(name, arg)) if isinstance(arg, DTensor) else arg
            for name, arg in self.given.items()
        )
        result = attend(*args)
        if isinstance(result, Tensor):
            return self._like_q(self.spec.results[0], result, *self.expected)
        return tuple(map(self._like_q, self.spec.results, result, self.expected))

    def _like_q(self, name: str, tensor: Any, like: Tensor) -> DTensor:
        if name not in ("out", "lse"):  # gradients and lists of blocks stay where they were made
            return tensor
        moved = (0, 1, 2, 3) if name == "out" else _IN_LSE.get(self.layout, (0, 1, 2))
        wanted = [
            Shard(moved[theirs.dim]) if type(theirs) is Shard and theirs.dim < like.ndim else ours
            for theirs, ours in zip(self.given["q"].placements, tensor.placements, strict=True)
        ]
        if wanted == list(tensor.placements):
            return tensor
        local = tensor.redistribute(placements=wanted).to_local()
        return _wrap(local, like, tensor.device_mesh, wanted)


def _split(spec: OpSpec, args: Sequence[Any], kwargs: dict[str, Any]) -> _Work:
    given = dict(zip(spec.parameters, args, strict=False))
    inputs: dict[str, Any] = {key: arg for key, arg in given.items() if isinstance(arg, Tensor)}
    _check_inputs(spec, inputs)

    # Errors must be about the whole tensors, and be raised on every rank before any exchange.
    whole = {
        key: torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
        for key, tensor in inputs.items()
    }
    result = spec.prepare(*{**given, **whole}.values(), **kwargs).new_result()

    layout = spec.layout(given | kwargs)
    inputs = {key: tensor for key, tensor in inputs.items() if key not in gradients.LEADING}
    dims = {key: spec.splits(key, tensor, layout) for key, tensor in inputs.items()}
    _refuse_balanced_tokens(spec.name, inputs["q"], dims["q"])
    expected = result if isinstance(result, tuple) else (result,)
    return _Work(spec, layout, _choose_splits(inputs, dims), given, expected)


@torch.no_grad()
def _attend(
    spec: OpSpec, cls: type, op: Any, types: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> Result:
    work = _split(spec, [x.detach() if isinstance(x, Tensor) else x for x in args], kwargs)

    def wrap(name: str, local: Tensor, like: Tensor) -> DTensor:
        return _wrap(local, like, work.given["q"].device_mesh, work.placements(name, like))

    def on_shards(*moved: Any) -> Result:
        result = op(*(x.to_local() if isinstance(x, DTensor) else x for x in moved), **kwargs)
        if isinstance(result, Tensor):
            return wrap(spec.results[0], result, *work.expected)
        return tuple(map(wrap, spec.results, result, work.expected))

    return work.run(on_shards)


def _differentiate(
    spec: OpSpec, record: Callable[..., Result], args: Sequence[Any], kwargs: dict[str, Any]
) -> Result:
    """Reshard outside the op's autograd node, so that its backward exchanges only gradients.

    Otherwise each rank's compiler would choose for itself which pass exchanges the saved tensors.
    """
    return _split(spec, args, kwargs).run(record)


@torch.no_grad()
def _write(
    spec: OpSpec, cls: type, op: Any, types: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> None:
    """Run an op that writes in place. Each rank writes all that its shard or replica gets."""
    given = dict(zip(argument_names(op), args, strict=False))
    inputs = {name: arg for name, arg in given.items() if arg is not None}
    _check_inputs(spec, inputs)
    dims = {name: spec.splits(name, x, spec.layout(given)) for name, x in inputs.items()}
    name, written = next(iter(inputs.items()))
    ways: dict[Placement, str | None] = {Shard(dim): way for way, dim in dims[name].items()}
    ways[Replicate()] = None
    if not all(placement in ways for placement in written.placements):
        sharded = "".join(f" or sharded by its {way}" for way in dims[name])
        raise ArgumentError(f"{name} must be replicated{sharded}, got {written.placements}")
    work = _Work(spec, spec.layout(given), [ways[x] for x in written.placements], given, ())
    local = {name: _resharded(x, work.placements(name, x)).to_local() for name, x in inputs.items()}
    op(*(given | local).values(), **kwargs)


def _no_backward(cls: type, op: Any, types: Any, args: Sequence[Any], kwargs: Any) -> Tensor:
    grad, mesh = args[0], args[0].device_mesh
    with torch.no_grad():
        return DTensor.from_local(op(grad.to_local(), *args[1:]), mesh, [Replicate()] * mesh.ndim)


for _spec in specs.values():
    _kernel = functools.partial(_attend if _spec.results else _write, _spec)
    torch.library.register_torch_dispatch(f"rocmattn::{_spec.name}", DTensor, _kernel)
    if _spec.backward_call:
        gradients.around_node[_spec.name, DTensor] = functools.partial(_differentiate, _spec)
torch.library.register_torch_dispatch("rocmattn::_no_backward", DTensor, _no_backward)
