"""Do the jobs from a given one on, and print each outcome as soon as it is known."""

from __future__ import annotations

import contextlib
import json
import sys
import warnings

import torch

from torchattn_ops.cli.devices import made_current
from torchattn_ops.cli.selftest.checks import Outcome, jobs, perform
from torchattn_ops.cli.selftest.supervisor import MARK
from torchattn_ops.core.errors import FallbackWarning, describe, is_fatal
from torchattn_ops.testing import assume_target


def main(first: str, device: str, assumed_arch: str, *backends: str) -> None:
    warnings.simplefilter("ignore", FallbackWarning)  # the outcomes give the same reasons
    assumed = assume_target(assumed_arch) if assumed_arch else contextlib.nullcontext()
    with assumed, made_current(torch.device(device)):
        for backend, check in jobs(list(backends))[int(first) :]:
            device_lost = False
            try:
                outcome = perform(backend, check, torch.device(device))
            except Exception as error:
                outcome, device_lost = Outcome("FAILED", describe(error)), is_fatal(error)
            print(f"\n{MARK}{json.dumps([*outcome, device_lost])}", flush=True)
            if device_lost:
                return


if __name__ == "__main__":
    main(*sys.argv[1:])
