"""The calls that `torchattn-ops compile` makes. Their tensors are never read or written."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from torchattn_ops import ops
from torchattn_ops.adapters.guards import Options
from torchattn_ops.core.arithmetic import cdiv
from torchattn_ops.core.imports import load
from torchattn_ops.core.target import Target, target_of
from torchattn_ops.measure.compile.indexer_cases import indexer_cases
from torchattn_ops.ops.dsv4.pages import ROW_BYTES

ARCHITECTURES = (
    "gfx1200", "gfx1201", "gfx1100", "gfx1101", "gfx1151", "gfx90a", "gfx942", "gfx950",
    "sm80", "sm89", "sm90", "sm100", "sm120",
)  # fmt: skip
_DTYPES = {"fp16": torch.float16, "fp32": torch.float32}
_TOKENS, _DIMS = 1000, (64, 96, 128, 256)
_BACKWARD = "backward"  # in place of a precision


def _qkv(dim: int, form: str) -> list[torch.Tensor]:
    """Make views [B, T, H, D] of one fused tensor, which is over 2 GiB for the form "large".

    The form "short" has few enough keys for one launch to calibrate and quantise them, and
    "content" so many that several programs share the first halving.
    """
    used = {"short": 200, "content": 5000, "fewkeys": 5000}.get(form, _TOKENS)
    tokens = 2**30 // (6 * dim) + 1 if form == "large" else max(used, _TOKENS)
    fused = torch.empty(1, tokens, 3, 2, dim, dtype=_DTYPES.get(form, torch.bfloat16))
    return list(fused[:, :used].unbind(2))


def _attend(op: str, args: Sequence[Any], precision: str, **options: Any) -> object:
    """Call the op, or for `_BACKWARD` its backward alone, which then needs no forward kernel."""
    if precision != _BACKWARD:
        return getattr(ops, op)(*args, **options, precision=precision, backend="triton")
    out = torch.empty(args[0].shape, dtype=args[0].dtype)
    grad_lse = torch.empty(1, 2, out.shape[1]) if op == "sage_with_lse" else None
    backward = getattr(torch.ops.rocmattn, f"_{op}_backward")
    return backward(out, grad_lse, out, *args, **options, precision="full", backend="triton")


_SAGE_FORMS: dict[str, dict[str, Any]] = {
    "causal": {"is_causal": True},
    "window": {"window": (300, 20), "align": "lower_right"},
    "softcap": {"is_causal": True, "softcap": 30.0},
}


def _sage(precision: str, dim: int, form: str) -> object:
    q, k, v = _qkv(dim, form)
    if form == "varlen":
        bounds = torch.tensor([0, 300, _TOKENS], dtype=torch.int32)
        return _attend("sage_varlen", (q[0], k[0], v[0], bounds, bounds, 700, 700), precision)
    if form == "fewkeys":  # several programs then share the queries of one tile of keys
        k, v = k[:, :77], v[:, :77]
    mask = {
        "boolmask": torch.ones(_TOKENS, _TOKENS, dtype=torch.bool),
        "addmask": torch.zeros(_TOKENS, _TOKENS, dtype=q.dtype),
        "keymask": torch.ones(_TOKENS, dtype=torch.bool),
    }.get(form)
    args: tuple[Any, ...] = q, k, v, mask, torch.empty(2) if form.startswith("sink") else None
    args += (torch.empty(1, 2, _TOKENS),) * (form == "givenlse")  # as in a ring's backward
    op = "sage_with_lse" if form.endswith("lse") else "sage"
    return _attend(op, args, precision, tensor_layout="NHD", **_SAGE_FORMS.get(form, {}))


def _key_mask(form: str) -> torch.Tensor | None:
    return torch.ones(1, 1, 1, _TOKENS, dtype=torch.bool) if form.endswith("mask") else None


_SOL_FORMS: dict[str, dict[str, Any]] = {
    "exact": {"thresh_type": "exact"},
    "keepmask": {"keep": 0.1},
    "sla": {"keep": 0.1, "neighbours": False, "summaries": False},
    "slapairs": {"keep": 0.1, "neighbours": False, "summaries": False, "block_size": (128, 128)},
    "content": {"keep": 0.2, "grouping": "content"},
    "contentmask": {"grouping": "content"},
}


def _sol(precision: str, dim: int, form: str) -> object:
    (q, k, v), options = _qkv(dim, form), _SOL_FORMS.get(form, {})
    return _attend("sol", (q, k, v, _key_mask(form)), precision, **options)


def _sol_blocks(form: str) -> object:
    options = {key: value for key, value in _SOL_FORMS.get(form, {}).items() if key != "summaries"}
    return ops.sol_blocks(*_qkv(128, form)[:2], **options, backend="triton")


def _block_sparse(precision: str, dim: int, form: str) -> object:
    (q, k, v), side = _qkv(dim, form), 64 if form == "plain" else 128
    indices = torch.zeros(1, 2, cdiv(_TOKENS, side), 4, dtype=torch.int32)
    args = q, k, v, indices, indices[..., 0], _key_mask(form)
    options = {"block_size": (side, side), "summaries": form != "plain", "tensor_layout": "NHD"}
    return _attend("block_sparse", args, precision, **options)


_FLOATING_FORMS = ("plain", "largewindow", "largecmp", "large", "fp16", "fp32", "narrow")
# "v41" is a window of 528 bytes with a compressed pool of 288; "split" is not interleaved.
_V41_FORMS = ("v41", "v41-ragged-large", "v41-split-fp16", "528-fnuz-large", "v41-fp32-unaligned")
_DSV4_FORMS = {
    "prefill": (
        *_FLOATING_FORMS,
        "wide",
        "h16",
        "lse",
        "paged",
        "ocp",
        "fnuz-large",
        "ragged",
        *_V41_FORMS[:4],
    ),
    "decode": (*_FLOATING_FORMS, "paged-large", "fnuz", "ocp-fp32-unaligned", *_V41_FORMS),
    # Split as decode is, with the tiles of prefill.
    "batch": ("ocp-large", "ocp-ragged", "v41-large"),
}


def _dtype(words: list[str]) -> torch.dtype:
    return next((_DTYPES[word] for word in words if word in _DTYPES), torch.bfloat16)


def _pool(words: list[str], dim: int, is_large: bool, v41: int = 528) -> torch.Tensor:
    """Make a DSV4 pool of the form that `words` name. A large one is over 2 GiB."""
    pages = 2**16 if is_large else 2
    widths = {"v41": v41, "528": 528, "288": 288, "ocp": ROW_BYTES, "fnuz": ROW_BYTES}
    if width := widths.get(words[0]):
        storage = torch.empty(pages, 128 * width + ("unaligned" in words), dtype=torch.uint8)
        return storage[:, : 128 * width].unflatten(1, (128, width))
    rows = torch.empty(pages, 32, dim, dtype=_dtype(words))
    return rows[:, :16] if "paged" in words else rows.flatten(0, 1)


def _dsv4(phase: str, form: str) -> object:
    words = form.split("-")
    heads, dim = {"narrow": (8, 96), "wide": (64, 576), "h16": (16, 512)}.get(form, (64, 512))
    queries = {"prefill": (1, 1024), "decode": (1, 1), "batch": (4, 1)}[phase]
    window = _pool(words, dim, is_large="large" in words or form == "largewindow")
    cmp = _pool(words, dim, is_large="large" in words or form == "largecmp", v41=288)
    slots = torch.empty(*queries, 640, dtype=torch.int32)
    lists: dict[str, Any] = {"topk_idxs": slots, "n_window": 128}
    if "ragged" in words:
        flat, indptr = slots.flatten(), slots.new_empty(queries[0] * queries[1] + 1)
        lists = {"topk_idxs": flat, "n_window": len(flat), "cmp_idxs": flat}
        lists |= {"window_indptr": indptr, "cmp_indptr": indptr}
    elif phase != "prefill":
        lists["cmp_counts"] = slots.new_empty(queries)
    return (ops.sparse_dsv4_with_lse if form == "lse" else ops.sparse_dsv4)(
        torch.empty(*queries, heads, dim, dtype=_dtype(words)),
        window,
        cmp,
        torch.empty(heads),
        **lists,
        interleaved="split" not in words,
        backend="triton",
        fp8_format="fnuz" if "fnuz" in words else "ocp",
    )


def _write_pages(form: str) -> None:
    words = form.split("-")
    ops.write_fp8_pages(
        _pool(words, 512, "large" in words),
        torch.empty(5, 512, dtype=_dtype(words)),
        torch.empty(5, dtype=torch.int32),
        fp8_format="fnuz" if "fnuz" in words else "ocp",
        interleaved="split" not in words,
        backend="triton",
    )


def _cache(words: list[str], dim: int) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Make a cache of 4 sequences and its block table. A large one is over 2 GiB."""
    page_size = 16 if "pages16" in words else 256 if "pages256" in words else None
    if page_size is None:
        return torch.empty(4, _TOKENS, 2, dim, dtype=_dtype(words)), None
    pages = 2**29 // (page_size * dim) + 1 if "large" in words else 4
    cache = torch.empty(pages, page_size, 2, dim, dtype=_dtype(words))
    return cache, torch.empty(4, 4096 // page_size, dtype=torch.int32)


def _paged(phase: str, dim: int, form: str) -> object:
    """The form "all" has every option."""
    words = form.split("-")
    (cache, table), lengths = _cache(words, dim), torch.empty(4, dtype=torch.int32)
    q = torch.empty(4, {"decode": 1, "draft": 8, "prefill": 4096}[phase], 8, dim, dtype=cache.dtype)
    if "all" not in words:
        return ops.paged_attention(q, cache, cache, lengths, table, backend="triton")
    others = torch.empty(8), torch.zeros(5, dtype=torch.int32), lengths
    return ops.paged_attention_with_lse(
        q.flatten(0, 1), cache, cache, lengths, table, *others, softcap=30.0, backend="triton"
    )


def _append(form: str) -> None:
    cache, table = _cache(form.split("-"), 128)
    lengths = torch.empty(4, dtype=torch.int32)
    ops.append_to_cache(cache, cache[:4, :3].clone(), lengths, table, backend="triton")


def _paged_cases() -> dict[str, Callable[[], object]]:
    cases: dict[str, Callable[[], object]] = {}
    for phase, dim in itertools.product(("decode", "draft", "prefill"), (*_DIMS, 512)):
        forms = ["plain", "pages16-large", "pages256-large"]
        for form in forms + ["pages16-all-large", "fp16", "fp32"] * (dim == 128):
            cases[f"paged-{phase}-d{dim}-{form}"] = partial(_paged, phase, dim, form)
    return cases | {f"append-{form}": partial(_append, form) for form in ("plain", "pages16-large")}


def _guards(dim: int, form: str) -> None:
    """Launch the adapters' kernels: in place for the form "plain", else into another output."""
    q, k, v = _qkv(dim, form)
    guards = load("adapters.guards.plan").KernelGuards(target_of(q.device))
    if form == "transposed":
        q = k = v = torch.empty(1, dim, 2, _TOKENS, dtype=q.dtype).transpose(1, 3)
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    options = Options(tokens_first=True, with_lse=form == "lse", may_rotate=True)
    copies = guards.condition(q, k, v, options)
    guards.restore(copies.q, copies.maps, copies.q if form == "plain" else q)


def _backward_cases() -> dict[str, Callable[[], object]]:
    """The form "sinklse" also runs the forward, for the LSE."""
    dense = ["plain", "causal", "boolmask", "varlen", "window", "softcap", "fewkeys"]
    rarer = ["addmask", "keymask", "sink", "lse", "sinklse", "givenlse", "fp16", "large"]
    cases: dict[str, Callable[[], object]] = {}
    for name, call, forms, forms_at_128 in (
        ("sage", _sage, [*dense, "fp32"], rarer),
        ("sol", _sol, ["sla"], ["keepmask", "slapairs"]),
        ("block", _block_sparse, ["plain", "summarymask"], ["fp16", "fp32", "large"]),
    ):
        for dim in _DIMS:
            for form in forms + forms_at_128 * (dim == 128):
                cases[f"backward-{name}-d{dim}-{form}"] = partial(call, _BACKWARD, dim, form)
    return cases


def cases_for(target: Target) -> dict[str, Callable[[], object]]:
    """The calls by name, such as "sage-int8-d128-causal" or "dsv4-decode-largecmp"."""
    precisions = ["full", "int8", "int8_int8", *["int8_fp8"] * (target.fp8 is not None)]
    cases: dict[str, Callable[[], object]] = {}
    for name, call, forms, forms_at_128 in (
        ("sage", _sage, ["plain", "causal", "boolmask", "varlen"], ["addmask", "keymask", "lse"]),
        ("sol", _sol, ["plain", "keepmask", "content", "contentmask"], ["exact", "sla"]),
        ("block", _block_sparse, ["plain", "summarymask"], []),
    ):
        for precision, dim in itertools.product(precisions, _DIMS):
            extra = [*forms_at_128, "large"] * (dim == 128)
            if precision != "int8_int8" and name == "sage":
                extra += ["window", "softcap"] * (dim in (64, 128)) + ["sink"] * (dim == 128)
            if precision != "full" and name != "block":
                extra += ["short"] * (dim == 128)
            if precision == "full":  # otherwise the dtype ends at the first load
                extra += ["fp16"] * (dim == 128) + ["fp32"] * (dim >= 128)
            for form in forms + extra:
                cases[f"{name}-{precision}-d{dim}-{form}"] = partial(call, precision, dim, form)
    cases["sol-int8-d128-slapairs"] = partial(_sol, "int8", 128, "slapairs")
    for form in ("plain", "content", "slapairs"):
        cases[f"lists-d128-{form}"] = partial(_sol_blocks, form)
    cases["sage-int8-d256-fp32"] = partial(_sage, "int8", 256, "fp32")
    for phase, dsv4_forms in _DSV4_FORMS.items():
        for form in dsv4_forms:
            cases[f"dsv4-{phase}-{form}"] = partial(_dsv4, phase, form)
    for form in ("ocp", "fnuz-large", "ocp-fp32-unaligned", "528", "288-large", "288-split-fp32"):
        cases[f"pages-{form}"] = partial(_write_pages, form)
    for form in ("plain", "large", "transposed", "lse"):
        cases[f"guards-d128-{form}"] = partial(_guards, 128, form)
    for dim, form in ((40, "fp16"), (64, "plain"), (96, "fp32")):
        cases[f"guards-d{dim}-{form}"] = partial(_guards, dim, form)
    return cases | _backward_cases() | _paged_cases() | indexer_cases()
