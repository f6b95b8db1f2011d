"""Check that the installed release of an engine is one that its plugin can serve.

The check reads the engine's source. Importing it here would start the GPU, and fix its settings
before it has parsed its arguments.
"""

from __future__ import annotations

import ast
import importlib.metadata
import importlib.util
import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from torchattn_ops.core.reports import logger, warn_once

_REMEDY = "Set TORCHATTN_OPS_ENGINES=0 to keep the engine's own kernels"


class UnknownRelease(BaseException):
    """An engine's functions have changed. SGLang's loader would log an `Exception` and go on."""


class Engine(NamedTuple):
    """What a plugin relies on.

    Attributes:
        package: the engine's import name, which is also its distribution's.
        releases: those that are known, the oldest first.
        replaced: for each module, its functions' names and our replacements.
        mentioned: for each module, other names that its source must have.
    """

    package: str
    releases: Sequence[str]
    replaced: Mapping[str, Mapping[str, Callable[..., Any]]]
    mentioned: Mapping[str, Sequence[str]]


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]


def _source(module: str) -> str:
    """Return a module's source without importing its packages, or "" if there is none."""
    top, *rest = module.split(".")
    folders = getattr(importlib.util.find_spec(top), "submodule_search_locations", None) or ()
    files = (Path(folder, *rest).with_suffix(".py") for folder in folders)
    return next((file.read_text("utf-8") for file in files if file.exists()), "")


def _changes(engine: Engine) -> Iterator[str]:
    for module, functions in engine.replaced.items():
        body = ast.parse(_source(module)).body
        defined = {node.name: node.args for node in body if isinstance(node, ast.FunctionDef)}
        for name, ours in functions.items():
            if (args := defined.get(name)) is None:
                yield f"{module} has no function {name}"
                continue
            theirs = [x.arg for x in (*args.posonlyargs, *args.args, *args.kwonlyargs)]
            theirs += [x.arg for x in (args.vararg, args.kwarg) if x]
            known = inspect.signature(ours).parameters
            # An earlier release may lack the last parameters, if they have defaults.
            lacking = list(known.values())[len(theirs) :]
            if theirs != list(known)[: len(theirs)] or any(x.default is x.empty for x in lacking):
                yield f"{name} takes ({', '.join(theirs)}), and not ({', '.join(known)})"
    for module, names in engine.mentioned.items():
        words = set(re.findall(r"\w+", _source(module)))
        yield from (f"{module} does not use {name}" for name in names if name not in words)


def is_served(engine: Engine) -> bool:
    """Whether the plugin is to replace the engine's functions. Raise if they have changed."""
    if not torch.version.hip:
        logger.info("%s keeps its own kernels, because torch is not a ROCm build", engine.package)
        return False
    version = importlib.metadata.version(engine.package)
    this = f"{engine.package} {version}"
    known = f"torchattn-ops knows {engine.package} {', '.join(engine.releases)}"
    if _numbers(version) < _numbers(engine.releases[0]):
        warn_once(f"{this} is too old for the plugin, and keeps its own kernels: {known}")
        return False
    if changes := list(_changes(engine)):
        raise UnknownRelease(
            f"{known}, and {this} differs: {'; '.join(changes)}. {_REMEDY}, or install one of "
            "those releases or a later torchattn-ops."
        )
    if _numbers(version) not in map(_numbers, engine.releases):
        warn_once(
            f"{known}. {this} has the same functions, so they run on the ops, but a change in "
            f"their meaning would go unnoticed. {_REMEDY}."
        )
    return True
