"""The options that `patch_sdpa`, `replace_sdpa` and the compile backend share."""

from __future__ import annotations

import functools
import inspect
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from torchattn_ops.core.checks import BACKEND_CHOICES, MAX_TOKENS, PRECISIONS, check_choice, plain
from torchattn_ops.core.errors import ArgumentError
from torchattn_ops.ops.sparse.op import SOL

_SOL_OPTIONS = {
    "tau": (float, int),
    "thresh_type": (str,),
    "kv_splits": (int,),
    "sink_tokens": (int,),
    "sink_start": (int, type(None)),
    "exact_sink_queries": (bool,),
    "keep": (float, int, type(None)),
    "grouping": (str,),
    "neighbours": (bool,),
    "summaries": (bool,),
    "block_size": (tuple, list),
    "keep_rounding": (str,),
}


class Policy(NamedTuple):
    """Checked options. `make_policy` builds one; `patch_sdpa` documents the fields."""

    min_tokens: int | None = None
    strict: bool = False
    precision: str = "auto"
    backend: str = "auto"
    smooth_k: bool = True
    sol: tuple[tuple[str, Any], ...] | None = None  # the op's keywords; None turns Sol off
    sol_min_tokens: int = 0
    train: bool = False


_FORMAT = 1  # of a policy in an exported program


def policy_as_json(policy: Policy) -> str:
    """Write the policy for an exported `_sdpa`. `strict` and `train` matter only in export."""
    fields = policy._replace(strict=False)._asdict()
    del fields["train"]
    return json.dumps({"format": _FORMAT, **fields})


@functools.cache
def policy_from_json(text: str) -> Policy:
    fields = json.loads(text)
    if (version := fields.pop("format", None)) != _FORMAT:
        raise ArgumentError(
            f"this program's policy has format {version}, not {_FORMAT}; upgrade torchattn-ops"
        )
    sol = fields.pop("sol")
    return make_policy(**fields, sol=False if sol is None else dict(sol))


def _check_count(name: str, value: object) -> None:
    if not isinstance(value, int) or isinstance(value, bool) or value < 0:
        raise ArgumentError(f"{name} must be a whole number of tokens, 0 or more, got {value!r}")


def _sol_keywords(sol: bool | Mapping[str, Any]) -> dict[str, Any]:
    if sol is True:
        return {}
    if not isinstance(sol, Mapping):
        raise ArgumentError(
            f"sol must be True, False or a dict such as {{'tau': 1.5}}, got {sol!r}"
        )
    sol = {name: plain(value) for name, value in sol.items()}
    for name, value in sol.items():
        check_choice("each key of sol", name, tuple(_SOL_OPTIONS))
        if not isinstance(value, _SOL_OPTIONS[name]):
            wanted = _SOL_OPTIONS[name][0].__name__
            raise ArgumentError(f"sol[{name!r}] must be of type {wanted}, got {value!r}")
    longest = torch.empty(1, MAX_TOKENS, 1, 1, dtype=torch.float32, device="meta")
    SOL.prepare(longest, longest, longest, **sol)
    if "block_size" in sol:  # JSON gives a list, and a policy must be hashable
        sol["block_size"] = tuple(map(int, sol["block_size"]))
    return sol


def make_policy(
    min_tokens: int | None = None,
    strict: bool = False,
    *,
    precision: str = "auto",
    backend: str = "auto",
    smooth_k: bool = True,
    sol: bool | Mapping[str, Any] = False,
    sol_min_tokens: int = 0,
    train: bool = False,
    **unknown: Any,
) -> Policy:
    """Check the options now, so that a mistake does not wait for the first long call."""
    for name in unknown:
        raise ArgumentError(f"unknown option {name!r}; the options are {OPTIONS}")
    min_tokens, sol_min_tokens = plain(min_tokens), plain(sol_min_tokens)
    if min_tokens is not None:
        _check_count("min_tokens", min_tokens)
    _check_count("sol_min_tokens", sol_min_tokens)
    check_choice("strict", strict, (False, True))
    check_choice("smooth_k", smooth_k, (False, True))
    check_choice("train", train, (False, True))
    check_choice("precision", precision, PRECISIONS)
    check_choice("backend", backend, BACKEND_CHOICES)
    policy = Policy(min_tokens, bool(strict), precision, backend, bool(smooth_k), train=bool(train))
    if sol is False:
        if sol_min_tokens:
            raise ArgumentError("sol_min_tokens has no effect without Sol; also pass sol=True")
        return policy
    keywords = tuple(sorted(_sol_keywords(sol).items()))
    if train and ("grouping", "content") in keywords:
        raise ArgumentError(
            "train=True needs a backward, and Sol has none with grouping='content'; "
            "use grouping='position', or leave train=False to train with exact attention"
        )
    return policy._replace(sol=keywords, sol_min_tokens=sol_min_tokens)


OPTIONS = tuple(inspect.signature(make_policy).parameters)[:-1]
