"""The table of all stand-ins, and the choice of those that a program gets."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Literal, NamedTuple

from torchattn_ops.core._compat import freetoken
from torchattn_ops.core.checks import check_choice
from torchattn_ops.core.errors import ArgumentError
from torchattn_ops.integrations.stand_ins import patches

LEFT_OUT = "TORCHATTN_OPS_NO_STAND_IN"


class StandIn(NamedTuple):
    """A row of `TABLE`.

    Attributes:
        name: what a program imports.
        modules: for the package ("") and each submodule, such as "ops.fmha", the module in this
            folder that serves it with the names in its `__all__`. If that is a package, each of
            its modules serves the submodule of the same name. Missing parents are empty.
        version: its `__version__`, and that of its distributions.
        distributions: the names under which `importlib.metadata` finds it.
        is_default: False if it is given only by name, because a program that finds such a
            package changes what it does.
        if_installed: the real package is "hidden"; or it is imported and "patched".
        patches: for modules of the real package, the function to call once each is imported.
    """

    name: str
    modules: Mapping[str, str] = {}
    version: str = ""
    distributions: tuple[str, ...] = ()
    is_default: bool = False
    if_installed: Literal["hidden", "patched"] = "hidden"
    patches: Mapping[str, Callable[[], None]] = {}


_ROWS = (
    StandIn(
        "sageattention",
        modules={"": "sageattention", "core": "sageattention"},
        version="2.2.0",
        distributions=("sageattention",),
        is_default=True,
    ),
    StandIn(
        "sol_attn",
        modules={"": "sol_attn", "interface": "sol_attn"},
        version="0.1.0",
        distributions=("sol_attn",),
        is_default=True,
    ),
    StandIn(
        "flash_mla",
        modules={"": "flash_mla", "flash_mla_interface": "flash_mla"},
        version="1.0.0",
        distributions=("flash_mla",),
        is_default=True,
        if_installed="patched",
        patches={"flash_mla": patches.patch_flash_mla},
    ),
    StandIn(  # where it is not installed, startup.py provides an empty one to patch
        "aiter",
        is_default=True,
        if_installed="patched",
        patches={"aiter": patches.patch_aiter},
    ),
    StandIn(
        "freetoken",
        is_default=True,
        if_installed="patched",
        patches={
            freetoken.V4_KERNEL: patches.patch_freetoken_v4_attention,
            freetoken.V41_KERNEL: patches.patch_freetoken_v41_attention,
            freetoken.V4_BACKEND[0]: patches.patch_freetoken_v4_indexer,
            freetoken.V41_BACKEND[0]: patches.patch_freetoken_v41_indexer,
        },
    ),
    StandIn(
        "flash_attn", modules={"": "flash_attn"}, version="2.8.3", distributions=("flash-attn",)
    ),
    StandIn(
        "fastvideo_kernel",
        modules=dict.fromkeys(
            ("", "ops", "block_sparse_attn", "block_sparse_attn_256", "triton_kernels.index"),
            "sparse.fastvideo_kernel",
        ),
        version="0.3.5",
        distributions=("fastvideo-kernel",),
        patches={patches.FASTVIDEO_ON_ROCM: patches.patch_fastvideo},
    ),
    StandIn("vsa", modules={"": "sparse.vsa"}, version="0.0.4", distributions=("vsa",)),
    StandIn(
        "spas_sage_attn",
        modules=dict.fromkeys(("", "core", "utils", "autotune"), "sparse.spas_sage_attn"),
        version="0.1.0",
        distributions=("spas_sage_attn",),
    ),
    StandIn(
        "block_sparse_attn",
        modules=dict.fromkeys(("", "block_sparse_attn_interface"), "sparse.block_sparse_attn"),
        version="0.0.2",
        distributions=("block_sparse_attn",),
    ),
    StandIn(
        "xformers",
        modules={
            "": "xformers",
            **{
                f"ops.fmha.{kernels}": "xformers.ops.fmha.common"
                for kernels in ("ck", "ck_splitk", "cutlass", "flash", "flash3", "triton_splitk")
            },
        },
        version="0.0.32",
        distributions=("xformers",),
    ),
)
TABLE = {row.name: row for row in _ROWS}


def chosen(also: Iterable[str], quantise: bool) -> list[StandIn]:
    """Check the arguments, and list the default rows and those named, less any left out."""
    if isinstance(also, (str, bytes)) or not isinstance(also, Iterable):
        raise ArgumentError(f"also must be a list of names, such as ['flash_attn']; got {also!r}")
    named, left_out = list(also), os.environ.get(LEFT_OUT, "").replace(",", " ").split()
    for argument, names in (("also", named), (LEFT_OUT, left_out)):
        if unknown := [name for name in names if name not in list(TABLE)]:
            raise ArgumentError(
                f"{argument} must list some of {', '.join(TABLE)}; got {unknown[0]!r}"
            )
    check_choice("quantise", quantise, (False, True))
    if quantise and all(TABLE[name].is_default for name in named):
        raise ArgumentError(
            "quantise applies only to the stand-ins that are given by name; list one in also, "
            "such as flash_attn"
        )
    wanted = [row for row in TABLE.values() if row.is_default or row.name in named]
    return [row for row in wanted if row.name not in left_out]
