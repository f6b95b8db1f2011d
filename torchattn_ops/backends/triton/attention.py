"""The tiles, the format and the attention launch of a variant of Sage or Sol."""

from __future__ import annotations

from .arithmetic import padded
from .autotune import TiledLaunch
from .formats import Format, format_for
from .launch import Kernel, Values
from .offers import attention_offer
from .problem import Variant
from .tiles import sm90_attention_tiles


def attention_launch(
    variant: Variant, kernel: Kernel, constants: Values, *, shared_queries: int
) -> tuple[TiledLaunch, Format]:
    """`shared_queries` is the most queries that attend to the same keys."""
    target, width = variant.target, padded(max(variant.dim, variant.dim_v))
    if variant.sm90:
        summaries = variant.pattern is not None and variant.pattern.summaries
        choices = [
            sm90_attention_tiles(
                variant.precision, width=width, rows=shared_queries, summaries=summaries
            )
        ]
    else:
        offer = attention_offer(
            "sparse" if variant.pattern else "sage", target, variant.precision, variant.dtype,
            width=width, causal=variant.causal, masked=variant.masked,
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
        partial=variant.causal or variant.masked or skips_blocks,
        sm90=variant.sm90,
    )
    described_rows = {"k": form.tile, "v": form.pad_v}
    constants, tuned_for = {**constants, "FORM": form}, ("queries", "keys")
    constants["STRIDING"] = variant.is_for_promoted and target.vendor == "nvidia"
    return TiledLaunch(kernel, target, constants, choices, tuned_for, described_rows), form
