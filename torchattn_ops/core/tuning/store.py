"""Find, read and write the profile of a GPU. A process reads it once."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from torchattn_ops.core import cache, reports, variables
from torchattn_ops.core._compat.environ import reader
from torchattn_ops.core.target import Target, target_of
from torchattn_ops.core.tuning.profile import Profile, Setup, Unusable, from_json

OFF = "0"
REMEDY = "Run `torchattn-ops tune` again, or delete the file."
_KERNEL_SOURCES = (
    "adapters/**/*.py",
    "common/**/*.py",
    "ops/*/**/*.py",
    "core/_compat/elementwise.py",
    "core/_compat/gluon.py",
    "core/dual_issue.py",
    "core/launch.py",
    "core/plan.py",
)

imposed: list[Profile] = []  # the stack behind `imposing`
_variable = reader(variables.PROFILES)


class _Found(NamedTuple):
    profile: Profile | None = None
    problem: str | None = None  # why a file is passed over


def folder() -> Path | None:
    """The folder of the profiles, or None if they are turned off."""
    given = variables.value(variables.PROFILES)
    return None if given == OFF else Path(os.path.expanduser(given or "~/.torchattn-ops"))


def _chip(target: Target) -> str:
    return f"{target.arch}-{target.compute_units}cu"


def _triton_version() -> str:
    try:
        return importlib.import_module("triton").__version__
    except Exception:  # routing reports a Triton that is absent or broken
        return "none"


@functools.cache
def kernels_digest(package: Path = Path(__file__).parents[2]) -> str:
    """Hash the source of the kernels, tiles and launches, which also changes between releases."""
    digest = hashlib.sha256()
    for pattern in _KERNEL_SOURCES:
        for path in sorted(package.glob(pattern), key=Path.as_posix):
            digest.update(path.read_text(encoding="utf-8").encode())  # as text: git may write CRLF
    return digest.hexdigest()[:12]


def setup_of(target: Target) -> Setup:
    from torchattn_ops import __version__

    versions = str(torch.__version__), _triton_version(), __version__
    return Setup(_chip(target), *versions, kernels_digest())


def file_name(setup: Setup) -> str:
    name = f"{setup.chip}-torch-{setup.torch}-triton-{setup.triton}.json"
    return re.sub(r"[^\w.+-]", "_", name)


@functools.lru_cache(maxsize=64)
def _find(target: Target, variable: Any) -> _Found:
    place = folder()
    # The user's own measurements say nothing about a GPU that is only assumed.
    if place is None or not target.vendor or (target.assumed and not variable):
        return _Found()
    try:
        names = sorted(os.listdir(place))
    except FileNotFoundError:
        return _Found()
    except OSError as error:
        if not variable:  # such as another user's home, under sudo or in a container
            return _Found()
        return _Found(problem=f"{variables.PROFILES} must name a folder of profiles: {error}.")
    names = [name for name in names if re.fullmatch(rf"{re.escape(_chip(target))}-.*\.json", name)]
    if not names:
        return _Found()
    setup, problems = setup_of(target), []
    # A file that has the name decides. Without one, any other may be this one, renamed.
    for name in [file_name(setup)] if file_name(setup) in names else names:
        try:
            profile = from_json((place / name).read_bytes(), setup)
        except OSError as error:
            problems.append(f"{place / name} cannot be read: {error.strerror}")
        except Unusable as error:
            problems.append(f"{place / name} {error}")
        else:
            profile.path = str(place / name)
            return _Found(profile)
    return _Found(problem=f"The profile {problems[-1]}. {REMEDY}")


def profile_for(target: Target) -> Profile | None:
    """The profile in use on this GPU. One that cannot be used is passed over, with one warning."""
    if imposed:
        return imposed[-1]
    profile, problem = _find(target, *_variable())
    if problem:
        reports.warn_once(f"{problem} Until then the defaults are used.")
    return profile


def status(device: torch.device | str) -> str:
    """Describe the profile for this device in one line."""
    target = target_of(torch.device(device))
    profile, problem = _find(target, *_variable())
    if problem:
        return f"passed over. {problem}"
    if profile:
        counts = len(profile.tiles), len(profile.routes), len(profile.sdpa)
        return "{} (tiles: {}, routes: {}, SDPA thresholds: {})".format(profile.path, *counts)
    if folder() is None:
        return f"turned off by {variables.PROFILES}={OFF}"
    return "none; `torchattn-ops tune` makes one" if target.family else "none"


def forget() -> None:
    """Read the files again, and warn again."""
    _find.cache_clear()
    reports.forget()
    cache.forget()


def write_atomically(path: Path, text: str) -> None:
    """Replace a file so that a reader finds the old one or the new one, whatever happens."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        draft = Path(scratch, path.name)
        with draft.open("w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)


def write(path: Path, text: str) -> None:
    """Save a profile, which this process then uses too."""
    write_atomically(path, text)
    forget()


@contextlib.contextmanager
def imposing(profile: Profile) -> Iterator[None]:
    """Use this profile on every GPU and in every thread, in place of any file."""
    imposed.append(profile)
    try:
        yield
    finally:
        imposed.remove(profile)
