"""Check torch's version at import.

The package's metadata has no lower bound, or pip could replace a ROCm torch with PyPI's.
"""

from __future__ import annotations

import re

import torch

OLDEST_TORCH = (2, 9)


def release_of(version: str) -> tuple[int, ...]:
    """The major and minor number of a version such as "2.10.0a0+rocm7.10.0a20251015"."""
    return tuple(int(part) for part in re.findall(r"\d+", version)[:2])


def dotted(release: tuple[int, ...]) -> str:
    return ".".join(map(str, release))


def check_torch() -> None:
    release = release_of(torch.__version__)
    if release and release < OLDEST_TORCH:
        raise ImportError(
            f"torchattn-ops needs torch {dotted(OLDEST_TORCH)} or later, and {torch.__version__} "
            "is installed. Upgrade torch from where that build came: PyPI's has no AMD support, "
            "and docs/amd.md has the steps for ROCm."
        )
