"""Sage, or Sol with its schedule, in a diffusers pipeline or model.

Attention processors differ from model to model, but all end in `F.scaled_dot_product_attention`.
So each attention module notes when it is running, and our SDPA function hands us the calls that
come from inside one. Every other call passes through.
"""

from __future__ import annotations

import functools
import inspect
import sys
import threading
import weakref
from collections.abc import Iterator, Sized
from typing import Any

import torch
from torch import Tensor, nn

from .._compat.hosts import ATTENTION_BACKEND
from .._compat.torch import uncompiled
from ..dispatch.reports import warn_once
from ..errors import ArgumentError
from ..schedule import SolAttention
from ..schedule.config import Config
from ..schedule.steps import StepCounter, count_steps
from ..sdpa.binding import Binding
from ..sdpa.call import SdpaCall, attend_in_4d
from ..sdpa.refusal import present, sizes_or_refusal
from .handle import Handle

_TIMESTEP_NAMES = ("timestep", "timesteps", "t")
_enabled: weakref.WeakSet[nn.Module] = weakref.WeakSet()


class _Running(threading.local):
    """The attention module that this thread is in."""

    def __init__(self) -> None:
        self.site: _Site | None = None
        self.cross_length = 0
        self.served = False


_running = _Running()


class DiffusersHandle(Handle):
    """What `enable_diffusers` returns."""

    def __init__(self, attention: SolAttention, use_sol: bool) -> None:
        super().__init__()
        self.attention = attention
        self.use_sol = use_sol
        self.layers: list[str] = []  # the blocks that `dense_layers` numbers, in the first model
        self._counter = StepCounter()
        self._step = torch.zeros((), dtype=torch.int64, device="cpu")
        self._grid: tuple[int, ...] | None = None
        self._num_steps: int | None = None

    @property
    def step(self) -> int:
        """The step of the latest call. Steps are counted only if the schedule has dense steps."""
        return self._counter.step

    def reset(self, num_steps: int | None = None) -> None:
        """Make the next call step 0, of `num_steps`. A pipeline does this as each run starts."""
        self._counter.reset()
        self._num_steps = num_steps if self.attention.dense_last_steps else None


class _Argument:
    """Finds one argument of a module's `forward`, given by position or by name."""

    def __init__(self, module: nn.Module, *names: str) -> None:
        parameters = list(inspect.signature(type(module).forward).parameters)[1:]
        self.name = next((name for name in names if name in parameters), None)
        self.position = parameters.index(self.name) if self.name else len(parameters)

    def get(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.name is None:
            return None
        return args[self.position] if self.position < len(args) else kwargs.get(self.name)


class _ModelHook:
    """Reads the step and the token grid from the arguments of a denoising model."""

    def __init__(self, handle: DiffusersHandle, model: nn.Module) -> None:
        self.handle = handle
        self.timestep = _Argument(model, *_TIMESTEP_NAMES)
        self.latents = _Argument(model, "hidden_states")
        self.patch: Any = getattr(getattr(model, "config", None), "patch_size", None)
        name = type(model).__name__
        if handle.attention.follows_steps and self.timestep.name is None:
            raise ArgumentError(
                f"dense_steps needs a timestep, but {name}.forward has no argument named one of "
                f"{_TIMESTEP_NAMES}; set dense_steps and dense_last_steps to 0"
            )
        is_video = isinstance(self.patch, list | tuple) and len(self.patch) == 3
        if handle.attention.reorder != "none" and not (is_video and self.latents.name):
            raise ArgumentError(
                "reorder='morton3d' needs a video model with a 3-D patch_size, such as Wan; "
                f"{name} has patch_size={self.patch}. Use reorder='none'."
            )

    def before(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        handle = self.handle
        if handle.attention.follows_steps:
            timestep = self.timestep.get(args, kwargs)
            if timestep is None:
                raise ArgumentError(f"dense_steps needs {self.timestep.name}, but it was not given")
            handle._step = handle._counter.count(timestep)
        lacks_length = handle._num_steps is None and handle.attention.num_steps is None
        if handle.attention.dense_last_steps and lacks_length:
            raise ArgumentError(
                "dense_last_steps needs the run's length: call handle.reset(num_steps) before it, "
                "or put num_steps in the setting"
            )
        if handle.attention.reorder != "none":
            shape = self.latents.get(args, kwargs).shape
            handle._grid = tuple(shape[axis] // self.patch[axis] for axis in (-3, -2, -1))


class _Site:
    """One attention module. It holds no layer number, so compiled blocks can share a graph."""

    def __init__(
        self, handle: DiffusersHandle, module: nn.Module, schedule: SolAttention | None
    ) -> None:
        self.handle = handle
        self.schedule = schedule  # of its layer; None if that is always dense
        self.module = module
        self.inner = module.forward
        self.active = True
        self.states = _Argument(module, "hidden_states")
        self.context = _Argument(module, "encoder_hidden_states")

    def retire(self) -> None:
        """Pass calls through from now on, for whoever has wrapped our `forward`."""
        self.active = False

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """The module's `forward`. Unlike a pair of hooks, it cleans up after Ctrl-C too."""
        if not self.active:
            return self.inner(*args, **kwargs)
        states, context = self.states.get(args, kwargs), self.context.get(args, kwargs)
        has_context = isinstance(states, Tensor) and context is not None and context is not states
        # With a context, attention is joint if it has more queries than the module has tokens.
        _running.cross_length = _tokens(states) if has_context else 0
        _running.served = False
        _running.site = self
        try:
            output = self.inner(*args, **kwargs)
        finally:
            _running.site = None
        if not _running.served:
            warn_once(
                f"{type(self.module.processor).__name__} runs without torchattn_ops: its attention "
                "did not reach our F.scaled_dot_product_attention. It may use another attention "
                "backend, or another library has since replaced that function."
            )
        return output

    def attend(self, call: SdpaCall) -> Tensor | None:
        """The result, or None to leave the call to torch."""
        _running.served = True
        sizes = sizes_or_refusal(call, present(call))
        if isinstance(sizes, str):
            warn_once(f"diffusers attention is left to torch: {sizes}")
            return None
        queries, keys = call.query.shape[-2], call.key.shape[-2]
        if queries <= _running.cross_length:
            return None
        if queries != keys:
            if self.schedule is not None and queries < keys:
                warn_once(
                    "diffusers attention with more keys than queries is left to torch, as it may "
                    "be cross-attention; if its keys are cached, patch_sdpa(sol=...) serves it"
                )
            return None
        handle = self.handle
        options: dict[str, Any] = {"is_causal": call.is_causal, "scale": call.scale}
        if self.schedule is not None:
            options.update(step=handle._step, grid=handle._grid, num_steps=handle._num_steps)
        attention = handle.attention.dense if self.schedule is None else self.schedule

        def tokens_first(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
            q, k, v = (x.transpose(1, 2) for x in (q, k, v))
            return attention(q, k, v, mask, **options).transpose(1, 2)

        return attend_in_4d(call, sizes, tokens_first)


def _serve(call: SdpaCall) -> Tensor | None:
    site = _running.site
    return None if site is None else site.attend(call)


def _tokens(states: Tensor) -> int:
    return states.shape[2] * states.shape[3] if states.ndim == 4 else states.shape[-2]


def _denoisers(target: Any) -> list[nn.Module]:
    if isinstance(target, nn.Module):
        models = [target]
    else:
        components = getattr(target, "components", {})
        names = [name for name in components if "transformer" in name or name == "unet"]
        models = [components[name] for name in names if isinstance(components[name], nn.Module)]
    models = list(dict.fromkeys(map(uncompiled, models)))
    if not models or not all(any(_attention_modules(model)) for model in models):
        raise ArgumentError(
            "target must be a diffusers pipeline with a transformer or unet, or such a model; "
            f"found no attention processors in this {type(target).__name__}"
        )
    if any(model in _enabled for model in models):
        raise ArgumentError("target is already enabled; call undo() on the earlier handle first")
    return models


def _attention_modules(module: nn.Module) -> Iterator[tuple[str, Any]]:
    return ((name, each) for name, each in module.named_modules() if hasattr(each, "processor"))


def _blocks(model: nn.Module) -> dict[str, nn.Module]:
    """The members of the model's own module lists that have attention, in order."""
    return {
        f"{name}.{index}": block
        for name, child in model.named_children()
        if isinstance(child, nn.ModuleList)
        for index, block in enumerate(child)
        if any(_attention_modules(block))
    }


def _hook_model(handle: DiffusersHandle, model: nn.Module, schedule: SolAttention) -> None:
    blocks = _blocks(model)
    if handle.use_sol and not blocks:
        raise ArgumentError(
            f"sol needs a model with a list of blocks, and {type(model).__name__} has none; "
            "pass the whole transformer or pipeline"
        )
    handle.layers = handle.layers or list(blocks)
    if handle.use_sol:
        hook = _ModelHook(handle, model).before
        handle.on_undo(model.register_forward_pre_hook(hook, with_kwargs=True).remove)
    distinct: dict[SolAttention | None, SolAttention | None] = {}  # equal ones share a graph
    schedules = {}
    for layer, block in enumerate(blocks.values() if handle.use_sol else ()):
        own = schedule.for_layer(layer, len(blocks))
        for _, module in _attention_modules(block):
            schedules[module] = distinct.setdefault(own, own)
    for _, module in _attention_modules(model):
        if getattr(module, "is_cross_attention", False):
            continue
        site = _Site(handle, module, schedules.get(module))
        handle.set_item(vars(module), "forward", site.forward)
        handle.on_undo(site.retire)
        if getattr(module.processor, ATTENTION_BACKEND, None) is not None:
            handle.set_item(vars(module.processor), ATTENTION_BACKEND, None)
    _enabled.add(model)
    handle.on_undo(functools.partial(_enabled.discard, model))


def _run_length(pipeline: Any, iterable: Any, total: int) -> int:
    """Some schedulers have more timesteps than their progress bar has steps."""
    scheduler = getattr(pipeline, "scheduler", None)
    timesteps = iterable if isinstance(iterable, Tensor) else getattr(scheduler, "timesteps", None)
    if not isinstance(timesteps, Tensor) or timesteps.ndim != 1 or len(timesteps) < total:
        return total
    if total < (getattr(scheduler, "num_inference_steps", None) or len(timesteps)):
        timesteps = timesteps[-total * getattr(scheduler, "order", 1) :]  # as from a picture
    if (steps := count_steps(timesteps)) is None:
        warn_once(
            f"the timesteps of {type(scheduler).__name__} both fall and rise, so dense_steps and "
            "dense_last_steps pick the wrong steps; use another scheduler"
        )
    return steps or total


def _reset_on_each_run(handle: DiffusersHandle, pipeline: Any) -> None:
    """A pipeline opens its progress bar, shown or not, just before its denoising loop."""
    progress_bar = pipeline.progress_bar

    def reset_and_open(*args: Any, **kwargs: Any) -> Any:
        steps = args[0] if args else kwargs.get("iterable")
        total = args[1] if args[1:] else kwargs.get("total")
        total = len(steps) if isinstance(steps, Sized) else total
        needed = handle.attention.dense_last_steps
        handle.reset(_run_length(pipeline, steps, total) if needed and total else None)
        return progress_bar(*args, **kwargs)

    handle.set_item(vars(pipeline), "progress_bar", reset_and_open)


def _drop_compiled_graphs() -> None:
    """torch.compile does not notice that a module's hooks have changed."""
    if "torch._dynamo" in sys.modules:
        torch.compiler.reset()


def enable_diffusers(
    target: Any,
    sol: bool | Config | SolAttention = False,
    *,
    precision: str | None = None,
    backend: str | None = None,
) -> DiffusersHandle:
    """Run the self-attention of a pipeline's denoiser, or of such a model, on Sage or Sol.

    Cross-attention, text encoders and the VAE are left as they are. This call and its undo both
    clear torch.compile's graphs in memory.

    Args:
        target: a pipeline, or a transformer or UNet; compiled or not.
        sol: False for Sage. Otherwise Sol's schedule: True for the defaults, a `SolAttention`,
            or what `SolAttention.from_config` takes.
        precision, backend: as for `sage`; they override the schedule's.
    """
    if isinstance(sol, SolAttention):
        sol = sol.to_config()
    options = {"precision": precision, "backend": backend}
    given = {name: value for name, value in options.items() if value is not None}
    schedule = SolAttention.from_config({} if isinstance(sol, bool) else sol, **given)
    models = _denoisers(target)
    by_step = SolAttention.from_config(schedule.to_config(), dense_layers=())
    handle = DiffusersHandle(by_step, use_sol=sol is not False)
    handle.on_undo(_drop_compiled_graphs)
    try:
        for model in models:
            _hook_model(handle, model, schedule)
        if not isinstance(target, nn.Module) and hasattr(target, "progress_bar"):
            _reset_on_each_run(handle, target)
        handle.on_undo(Binding(host=_serve).undo)
    except BaseException:
        handle.undo()
        raise
    _drop_compiled_graphs()
    return handle
