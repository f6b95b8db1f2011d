"""The tiles, the format and the attention launch of a variant of Sage or Sol."""

from __future__ import annotations

from .arithmetic import padded
from .autotune import TiledLaunch
from .formats import Format, format_for
from .launch import Kernel, Values
from .offers import attention_offer
from .problem import Variant
from .tiles import sm90_dense_tiles, sm90_sparse_tiles


def attention_launch(
    variant: Variant, kernel: Kernel, constants: Values
) -> tuple[TiledLaunch, Format]:
    target, width = variant.target, padded(max(variant.dim, variant.dim_v))
    if variant.sm90 and variant.pattern:
        choices = [sm90_sparse_tiles(width)]
    elif variant.sm90:
        choices = [sm90_dense_tiles(variant.precision, width=width)]
    else:
        offer = attention_offer(
            "sparse" if variant.pattern else "sage", target, variant.precision, variant.dtype,
            width=width, causal=variant.causal, masked=variant.masks_every_tile,
            packed=variant.op == "sage_varlen",
        )  # fmt: skip
        choices = list(offer.in_order(variant.profile, variant.autotune))
    tile = max(64, *(tiles.keys for tiles in choices))
    skips_blocks = variant.pattern is not None and not variant.pattern.summaries
    form = format_for(
        target,
        variant.precision,
        variant.dtype,
        dim=variant.dim,
        dim_v=variant.dim_v,
        tile=tile,
        wide=variant.wide,
        aligned=variant.aligned,
        partial=variant.causal or variant.masked or skips_blocks,
        may_fix_reference=variant.sm90 and variant.promotes and not variant.pattern,
    )
    described: dict[str, tuple[int, ...]] = {
        "k": (form.tile, form.pad),
        "v": (form.pad_v, form.tile),
    }
    if not form.quantised:
        described = {"k": (1, 1, form.tile, form.pad), "v": (1, 1, form.tile, form.pad_v)}
    constants, tuned_for = {**constants, "FORM": form}, ("queries", "keys")
    constants["STRIDING"] = variant.is_for_promoted and target.vendor == "nvidia"
    return TiledLaunch(kernel, target, constants, choices, tuned_for, described), form
