"""One eager step of diffusers' denoisers: plain, with Sage, and with `sol=True`.

The weights are random, so this shows times and routes, and makes no picture. `--size real` wants a
GPU. With `sol=True`, it times a step after the dense ones.
"""

import argparse
import contextlib
import json
import random
import statistics
import time
import warnings
from typing import Any

import torch
from random_models import DEVICE, MODELS

import torchattn_ops
from torchattn_ops.integrations import enable_diffusers

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("models", nargs="+", choices=MODELS)
parser.add_argument("--size", choices=("tiny", "real"), default="tiny")
parser.add_argument("--turns", type=int, default=9)
parser.add_argument("--sol", type=json.loads, help='one more setting, such as {"tau": 1}')
parser.add_argument("--min-tokens", type=int, help="0 takes even the calls that would not gain")
parser.add_argument("--probe", action="store_true", help="measure each layer's attention too")
args = parser.parse_args()
torch.manual_seed(0)
random.seed(0)
torch.set_grad_enabled(False)
warnings.filterwarnings("ignore", "Sol was asked for")  # the report says why
settings: dict[str, Any] = {"plain": None, "Sage": False, "sol=True": True}
if args.sol is not None:
    settings["--sol"] = args.sol


def step_ms(model: Any, inputs: dict[str, Any]) -> float:
    torchattn_ops.reset_call_counts()
    start = time.perf_counter()
    assert model(**inputs)[0][0].isfinite().all()  # waits for the device
    return (time.perf_counter() - start) * 1e3


for name in args.models:
    model, inputs_at = MODELS[name](args.size == "real")
    first, second = (inputs_at(torch.tensor([level], device=DEVICE)) for level in (0.9, 0.5))
    times: dict[str, list[float]] = {setting: [] for setting in settings}
    routes, reports = {}, {}
    for _ in range(1 + args.turns):  # take turns, as a GPU slows when it heats
        for setting, sol in random.sample(list(settings.items()), len(settings)):
            handle = (
                None if sol is None else enable_diffusers(model, sol, min_tokens=args.min_tokens)
            )
            with handle or contextlib.nullcontext():
                step_ms(model, first)
                times[setting].append(step_ms(model, second))
            routes[setting], reports[setting] = dict(torchattn_ops.call_counts()), repr(handle)

    print(f"\n{name}: {type(model).__name__}, {DEVICE}")
    print(f"{'attention':10} {'ms a step':>10} {'speed-up':>9}  calls")
    for setting, own in times.items():  # the first turn compiles
        ratios = [plain / ms for plain, ms in zip(times["plain"][1:], own[1:], strict=True)]
        figures = f"{statistics.median(own[1:]):10.1f} {statistics.median(ratios):9.2f}"
        print(f"{setting:10} {figures}  {routes[setting]}")
    print(reports[list(settings)[-1]])
    if args.probe:
        with torchattn_ops.probe() as found:
            model(**second)
        print(found, found.recommend(), sep="\n")
    del model
