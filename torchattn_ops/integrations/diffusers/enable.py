"""`enable_diffusers`, and the handle that it returns."""

from __future__ import annotations

import atexit
import dataclasses
import functools
import os
import sys
import weakref
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from torchattn_ops.core._compat.libraries import ATTENTION_BACKEND, modular_blocks
from torchattn_ops.core._compat.torch import allow_more_graphs
from torchattn_ops.core.checks import check_choice, plain
from torchattn_ops.core.errors import ArgumentError
from torchattn_ops.core.reports import warn_once
from torchattn_ops.integrations.diffusers import modules, reasons, sites, training
from torchattn_ops.integrations.diffusers.idle import Idle
from torchattn_ops.integrations.diffusers.runs import ProgressBar, Runs
from torchattn_ops.integrations.diffusers.structure import (
    TIMESTEP_NAMES,
    Structure,
    all_attention,
    attention_modules,
    denoisers_of,
    other_parts,
)
from torchattn_ops.integrations.gain import Rule
from torchattn_ops.integrations.handle import Handle
from torchattn_ops.schedule import SolAttention
from torchattn_ops.schedule.config import RECOMMENDED, Config
from torchattn_ops.sdpa import second_runs
from torchattn_ops.sdpa.patch import Binding


class _ProgressBarMethod:
    """Replaces the `progress_bar` method of a pipeline, or of a modular pipeline's loop."""

    def __init__(self, owner: Any, pipeline: Any, handle: DiffusersHandle) -> None:
        self._owner, self._open = owner, owner.progress_bar
        self._pipeline, self._handle = pipeline, handle

    def __call__(self, *args: Any, **kwargs: Any) -> ProgressBar:
        items = args[0] if args else kwargs.get("iterable")
        total = args[1] if args[1:] else kwargs.get("total")
        scheduler = getattr(self._pipeline, "scheduler", None)
        for model in denoisers_of(self._pipeline):
            if modules.runs_of(model) is None and any(attention_modules(model)):
                warn_once(
                    f"this pipeline's {type(model).__name__} runs without torchattn_ops, as it was "
                    "put in after enable_diffusers; undo, and enable the pipeline again"
                )
        self._handle._attach_parts(self._pipeline)  # some may have been put in since
        return ProgressBar(self._open(*args, **kwargs), self._handle.runs, scheduler, items, total)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as the original method, so that a copy of the pipeline is a plain one."""
        return getattr, (self._owner, "progress_bar")


def _owners_of_bars(pipeline: Any) -> Iterator[Any]:
    candidates = [pipeline, *modular_blocks(pipeline)]
    return (each for each in candidates if callable(getattr(type(each), "progress_bar", None)))


class DiffusersHandle(Handle):
    """Undoes `enable_diffusers`. Print it for a table of the calls, by route and reason."""

    def __init__(self, runs: Runs) -> None:
        super().__init__()
        self.layers: list[str] = []  # the blocks that `dense_layers` numbers, in the first model
        self.notes: list[str] = []  # what was assumed of models that are not in the table
        self.runs = runs
        self._parts: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # those that are not denoisers

    @property
    def step(self) -> int:
        """The latest call's step. Outside a pipeline it is counted only if some steps are dense."""
        return self.runs.counter.step

    @property
    def calls(self) -> Counter[tuple[str, str]]:
        """The number of calls for each (route, reason), leaving out those in compiled graphs."""
        return self.runs.tally.calls.copy()

    def reset(self, num_steps: int | None = None) -> None:
        """Make the next call step 0, of `num_steps`. A pipeline does this as each run starts."""
        num_steps = plain(num_steps)
        if num_steps is not None and (type(num_steps) is not int or num_steps < 1):
            raise ArgumentError(f"num_steps must be an int, 1 or more, got {num_steps!r}")
        self.runs.begin(num_steps)

    def follow(self, pipeline: Any) -> None:
        """Take in another pipeline with the same model, such as `from_pipe` makes.

        Its steps are followed, and its ControlNets, text encoders and VAE are served too.
        """
        models = [] if isinstance(pipeline, nn.Module) else denoisers_of(pipeline)
        if not any(modules.runs_of(model) is self.runs for model in models):
            raise ArgumentError(
                "pipeline must be one whose transformer or unet this handle has enabled; "
                "for any other, call enable_diffusers"
            )
        for owner in _owners_of_bars(pipeline):
            self.set_item(vars(owner), "progress_bar", _ProgressBarMethod(owner, pipeline, self))
        self._attach_parts(pipeline)

    def _attach_parts(self, pipeline: Any) -> None:
        for name, part in other_parts(pipeline):
            if part in self._parts:
                continue
            self._parts.add(part)
            if "controlnet" in name:
                _attach(self, part, Structure(part), [], name)
            else:
                for module in all_attention(part):
                    modules.attach(self, module, sites.Site(self.runs, name))

    def __exit__(self, *exception: Any) -> None:
        if exception[0] is not None:
            self.runs.end(is_complete=False)
        super().__exit__(*exception)

    def __repr__(self) -> str:
        return "\n".join([*self.notes, str(self.runs.tally)])


def _denoisers(target: Any) -> list[nn.Module]:
    models = denoisers_of(target)
    for model in models:
        why = reasons.why_no_row(model)
        if why and not any(attention_modules(model)):
            raise ArgumentError(f"target has no attention processors to enable: {why}")
    if not models or not all(any(attention_modules(model)) for model in models):
        raise ArgumentError(
            "target must be a diffusers pipeline with a transformer or unet, or such a model; "
            f"found no attention processors in this {type(target).__name__}"
        )
    if any(map(modules.runs_of, models)):
        raise ArgumentError(
            "target is already enabled; call undo() on the earlier handle first, or, for a second "
            "pipeline with the same model, that handle's follow(pipeline)"
        )
    return models


def _check(structure: Structure, schedule: SolAttention) -> None:
    name = structure.name
    if not structure.layers:
        raise ArgumentError(
            f"sol needs a model with a list of blocks, and {name} has none; "
            "pass the whole transformer or pipeline"
        )
    if schedule.follows_steps and structure.timestep is None:
        raise ArgumentError(
            f"dense_steps needs a timestep, but {name}.forward has no argument named "
            f"{structure.row.timestep or ' or '.join(TIMESTEP_NAMES)}; name it in "
            "register_diffusers_model, or set dense_steps and dense_last_steps to 0"
        )
    if schedule.reorder != "none" and structure.row.grid is None:
        raise ArgumentError(
            f"reorder='morton3d' needs the grid of {name}, which we do not know. Give it to "
            "register_diffusers_model, or use reorder='none'."
        )


def _assumptions(structure: Structure) -> str:
    lists = dict.fromkeys(layer.rpartition(".")[0] for layer in structure.layers)
    why = f", as {structure.why_unknown}" if structure.why_unknown else ""
    return (
        f"{structure.name} is not in the table of models{why}. "
        "Sol assumes that all self-attention in "
        f"{' and '.join(lists)} is the main stream, that it holds no text or audio, and that the "
        "timestep falls. If not, call register_diffusers_model."
    )


def _before_model(
    structure: Structure,
    runs: Runs,
    idle: Idle,
    checkpointing: list[nn.Module],
    model: nn.Module,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> None:
    arguments = structure.parameters.bind(args, kwargs)
    is_training = modules.thread.running.is_training = training.is_training(model, arguments)
    is_idle = not torch.compiler.is_compiling() and idle.begin(arguments)
    # Counting a step waits for the GPU. With our own dense steps, a missed one costs no accuracy.
    if not runs.wants_sol or (is_idle and runs.is_recommended):
        return
    if is_training and not torch.compiler.is_compiling():
        training.wrap_checkpoints(checkpointing)  # they may have been enabled after us
    if runs.attention.follows_steps and not is_training:
        timestep = arguments.get(structure.timestep or "")
        if timestep is None:
            raise ArgumentError(f"dense_steps needs {structure.timestep}, but it was not given")
        runs.count(-timestep if structure.row.time == "rising" else timestep)
    with_grid = runs.attention.reorder != "none"
    modules.thread.running.sequence = structure.sequence(arguments, with_grid)


def _after_model(idle: Idle, model: nn.Module, args: Any, output: Any) -> None:
    if not torch.compiler.is_compiling():
        idle.end(has_failed=output is None)
    modules.thread.running.sequence, modules.thread.running.is_training = None, False


def _state_without_hooks(model: nn.Module, ours: set[int]) -> dict[str, Any]:
    """Return the model's state without our hooks, so that a saved or copied model is plain."""
    state = type(model).__getstate__(model)  # type: ignore[operator]
    del state["__getstate__"]
    for name, hooks in state.items():
        if "hooks" in name and isinstance(hooks, dict) and ours & hooks.keys():
            state[name] = type(hooks)(each for each in hooks.items() if each[0] not in ours)
    return state


def _hook(handle: DiffusersHandle, model: nn.Module, structure: Structure, idle: Idle) -> None:
    checkpointing = []
    if handle.runs.wants_sol and handle.runs.rule.train:
        checkpointing = [x for x in model.modules() if hasattr(x, "gradient_checkpointing")]
    training.wrap_checkpoints(checkpointing)
    handle.on_undo(functools.partial(training.unwrap_checkpoints, checkpointing))
    before = functools.partial(_before_model, structure, handle.runs, idle, checkpointing)
    hooks = (
        model.register_forward_pre_hook(before, with_kwargs=True),
        model.register_forward_hook(functools.partial(_after_model, idle), always_call=True),
    )
    for hook in hooks:
        handle.on_undo(hook.remove)
    state = functools.partial(_state_without_hooks, model, {hook.id for hook in hooks})
    handle.set_item(vars(model), "__getstate__", state)


def _enable_model(handle: DiffusersHandle, model: nn.Module, schedule: SolAttention) -> None:
    structure, by_layer = Structure(model), []
    handle.layers = handle.layers or structure.layers
    if handle.runs.wants_sol:
        _check(structure, schedule)
        if not structure.is_known:
            handle.notes.append(_assumptions(structure))
            warn_once(handle.notes[-1])
        count = len(structure.layers)
        by_layer = [schedule.for_layer(layer, count) for layer in range(count)]
        by_layer = [by_layer[by_layer.index(own)] for own in by_layer]  # equal ones share a graph
        handle.on_undo(allow_more_graphs(len(set(by_layer))))
    idle = Idle(handle.runs.tally)
    _hook(handle, model, structure, idle)
    for site in _attach(handle, model, structure, by_layer):
        site.idle = idle
        idle.self_attentions += isinstance(site, sites.SelfAttention)


def _attach(
    handle: DiffusersHandle,
    model: nn.Module,
    structure: Structure,
    by_layer: list[SolAttention | None],
    part: str = "",
) -> list[sites.Site]:
    """Give each attention module of a denoiser, or of the ControlNet `part`, its site."""
    runs, found = handle.runs, []
    processors = {each: getattr(each, "processor", None) for each in all_attention(model)}
    backends = {each: getattr(processors[each], ATTENTION_BACKEND, None) for each in processors}
    for module, processor in processors.items():
        if processor is None or getattr(module, "is_cross_attention", False):
            name = type(module).__name__ if processor is None else sites.CROSS
            site = sites.Site(runs, part or name, in_denoiser=not part)
        else:
            is_sparse = by_layer and module in structure.main
            own = by_layer[structure.main[module][0]] if is_sparse else None
            site = sites.SelfAttention(structure, runs, module, own, part)
            if not structure.bypass and getattr(processor, ATTENTION_BACKEND, None) is not None:
                handle.set_item(vars(processor), ATTENTION_BACKEND, None)  # so that it calls SDPA
        modules.attach(handle, module, site)
        found.append((site, module))
    for site, module in found:  # modules can share a processor
        if getattr(processors[module], ATTENTION_BACKEND, None) is None:
            site.backend = backends[module]
    return [site for site, _ in found]


def _schedule_of(sol: Any, models: list[nn.Module], **given: Any) -> tuple[SolAttention, bool]:
    """Read `sol`. Also returns whether it stands for the recommended setting."""
    if isinstance(sol, SolAttention):
        sol = sol.to_config()
    elif not isinstance(sol, (Mapping, str, os.PathLike)):
        sol = plain(sol)
        if sol is not False and not (isinstance(sol, (int, float)) and 0 < sol <= 1):
            raise ArgumentError(
                "sol must be True, False, the share of blocks to keep (above 0 and at most 1), or "
                f"a setting as a dict, a file or a SolAttention; got {sol!r}"
            )
    if sol is False or not isinstance(sol, (int, float)):
        return SolAttention.from_config({} if sol is False else sol, **given), False
    if sol is not True:
        given["keep"] = sol
    for structure in map(Structure, models):
        if structure.timestep is None:
            given["dense_steps"] = 0
            warn_once(
                f"no step is dense, as {structure.name}.forward has no timestep that we know; "
                "name it in register_diffusers_model"
            )
    return SolAttention.from_config(RECOMMENDED, **given), True


def _drop_compiled_graphs() -> None:
    """Reset torch.compile, which does not notice that a module's hooks have changed."""
    if "torch._dynamo" in sys.modules:
        torch.compiler.reset()


def enable_diffusers(
    target: Any,
    sol: bool | float | Config | SolAttention = False,
    *,
    precision: str | None = None,
    backend: str | None = None,
    min_tokens: int | None = None,
    train: bool = False,
) -> DiffusersHandle:
    """Run the self-attention of a pipeline's denoiser, or of such a model, on Sage or Sol.

    Sol takes the main stream only, and keeps its text and audio exact. Cross-attention, text
    encoders and the VAE stay exact, and get linear memory where torch has no fused kernel. This
    call and its undo both clear torch.compile's graphs in memory.

    Args:
        target: a pipeline, modular or not, or a transformer or UNet; compiled or not.
        sol: False for Sage. True for the setting that we recommend: grouping by content with
            `keep=0.2`, and dense for the first fifth of a run, or for its first step if its length
            is unknown. A number replaces that `keep`. Or a `SolAttention`, or what
            `SolAttention.from_config` takes.
        precision, backend: as for `sage`; they override the schedule's.
        min_tokens: take the calls with at least this many queries and keys. None takes a GPU's call
            only where that is expected to be faster, as `patch_sdpa` does, and every call on a CPU.
        train: let `sol` and `precision` apply in training too, at every timestep; Sol must then
            group by position. Otherwise training is exact, in linear memory.
    """
    options = {"precision": precision, "backend": backend}
    given = {name: value for name, value in options.items() if value is not None}
    check_choice("train", train, (False, True))
    models = _denoisers(target)
    schedule, is_recommended = _schedule_of(sol, models, **given)
    by_step = SolAttention.from_config(schedule.to_config(), dense_layers=())
    wants_sol = plain(sol) is not False and by_step.method != "sage"
    if train and wants_sol and by_step.grouping == "content":
        raise ArgumentError(
            "train=True needs a backward, and Sol has none with grouping by content, which "
            "sol=True and a number mean. Give a setting by position, such as sol={'method': 'sla'} "
            "or sol={'keep': 0.2}, or leave train=False to train with exact attention."
        )
    judged = by_step if wants_sol else dataclasses.replace(by_step, method="sage")
    rule = Rule(judged, min_tokens, bool(train))
    handle = DiffusersHandle(Runs(by_step, rule, wants_sol, is_recommended))
    atexit.register(handle.runs.end)
    handle.on_undo(handle.runs.end)  # last of all, as its warning may raise
    handle.on_undo(functools.partial(second_runs.warn_if_awaited, handle.runs))
    handle.on_undo(functools.partial(atexit.unregister, handle.runs.end))
    handle.on_undo(_drop_compiled_graphs)
    try:
        for model in models:
            _enable_model(handle, model, schedule)
        if not isinstance(target, nn.Module):
            handle.follow(target)
        handle.on_undo(Binding(interceptor=modules.serve).undo)
    except BaseException:
        handle.undo()
        raise
    _drop_compiled_graphs()
    return handle
