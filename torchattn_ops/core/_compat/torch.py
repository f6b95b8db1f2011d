"""torch's private names that need no more than looking up."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchattn_ops.core._compat.names import find, require
from torchattn_ops.core._compat.tracing import run_while_tracing

# torch's own, even if another library has already rebound F's name.
native_sdpa: Callable[..., Tensor] = (
    find(torch, "_C._nn.scaled_dot_product_attention") or F.scaled_dot_product_attention
)


@run_while_tracing
def is_exporting() -> bool:
    """`torch.compiler.is_exporting`, untraced: traced by torch 2.10, it is true in any compile."""
    return torch.compiler.is_exporting()


_function_modes = find(torch.overrides, "_get_current_function_mode_stack")
_pop_mode = find(torch, "_C._pop_torch_function_stack")
_push_mode = find(torch, "_C._push_on_torch_function_stack")


def has_foreign_mode() -> bool:
    """Whether a TorchFunctionMode is active other than torch's own, like `torch.device(...)`."""
    if _function_modes is None:
        return torch.overrides.has_torch_function((torch.empty(()),))
    for mode in _function_modes():  # noqa: SIM110 (this runs in every call)
        if not type(mode).__module__.startswith("torch."):
            return True
    return False


def foreign_modes() -> list[Any]:
    """The active TorchFunctionModes that are not torch's own."""
    modes = _function_modes() if _function_modes else []
    return [mode for mode in modes if not type(mode).__module__.startswith("torch.")]


def through_mode(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Give the call to the innermost mode. torch 2.10 cannot trace `handle_torch_function`."""
    if _pop_mode is None or _push_mode is None:
        return torch.overrides.handle_torch_function(function, args[:1], *args, **kwargs)
    mode = _pop_mode()
    try:
        return mode.__torch_function__(function, (), args, kwargs)
    finally:
        _push_mode(mode)


# Whether a profiler records this thread's ops. If torch cannot say, assume that one does.
is_profiling: Callable[[], bool] = find(torch, "_C._autograd._profiler_enabled") or (lambda: True)


_empty_on_gpu = find(torch, "_C._dynamo.guards._empty_strided_cuda")


def allocator(like: Tensor) -> Callable[..., Tensor]:
    """`torch.empty_strided(shape, strides, dtype)` on `like`'s device, the current one.

    On a GPU this is the function that Inductor's code calls, which skips the dispatcher. It does
    not fill new memory with NaN, so it is not used if deterministic algorithms are on.
    """
    if _empty_on_gpu and like.is_cuda and not torch.are_deterministic_algorithms_enabled():
        return _empty_on_gpu
    device = like.device
    return lambda shape, strides, dtype: torch.empty_strided(
        shape, strides, dtype=dtype, device=device
    )


def is_view(tensor: Tensor) -> bool:
    return getattr(tensor, "_base", tensor) is not None


def argument_names(op: Any) -> list[str]:
    return [each.name for each in require(op, "_schema.arguments", to="read an op's arguments")]


def process_group(name: str) -> Any:
    module = "torch.distributed.distributed_c10d"
    return require(module, "_resolve_process_group", to="find a process group by name")(name)


def uncompiled(module: nn.Module) -> nn.Module:
    """The module that `torch.compile` wrapped, or the module itself."""
    return getattr(module, "_orig_mod", module)


def allow_more_graphs(factor: int) -> Callable[[], None]:
    """Multiply the number of graphs that torch.compile allows one function. Returns the undo."""
    config = find("torch._dynamo", "config")
    before = getattr(config, "recompile_limit", None)

    def undo() -> None:
        if before is not None and config.recompile_limit % factor == 0:
            config.recompile_limit //= factor

    if before is not None:
        config.recompile_limit = before * factor
    return undo


def inductor() -> Any:
    """Inductor's module, which has `compile`, `list_options` and `list_mode_options`."""
    return require("torch", "_inductor", to="compile with Inductor")


def register_compile_backend(name: str, backend: Callable[..., Any]) -> None:
    """Register a backend with Dynamo by name, for a checkout, which has no entry point."""
    module = "torch._dynamo.backends.registry"
    register, known = find(module, "register_backend"), find(module, "_BACKENDS")
    # Once torch has seen the entry point it registers the name itself, and refuses a duplicate.
    if register is not None and known is not None and name not in known:
        register(backend, name)
