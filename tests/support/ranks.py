"""Run a test file's `check_*` functions on every rank of a group of gloo processes, on loopback."""

import datetime
import json
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from support import LOOPBACK, run_python


def run_rank(checks, folder, rank, ranks, *names):
    """Print, as JSON, the traceback of each check that fails and null for the others."""
    dist.init_process_group(
        "gloo",
        init_method=(Path(folder) / "store").as_uri(),
        rank=int(rank),
        world_size=int(ranks),
        timeout=datetime.timedelta(seconds=120),
    )
    failures = dict.fromkeys(names)
    for name in names:
        torch.manual_seed(0)
        try:
            checks[name]()
        except (Exception, pytest.fail.Exception):
            failures[name] = traceback.format_exc()
    print(json.dumps(failures), flush=True)
    dist.barrier()
    dist.destroy_process_group()


def run_ranks(script, folder, ranks, names, env=None):
    """Start the ranks. The script must pass its globals and its arguments to `run_rank`."""
    # That cache would give one rank another's graph.
    env = {**LOOPBACK, "OMP_NUM_THREADS": "1", "TORCHINDUCTOR_AUTOGRAD_CACHE": "0", **(env or {})}

    def run(rank):
        done = run_python(script, folder, rank, ranks, *names, env=env)
        return json.loads(done.stdout.splitlines()[-1])

    with ThreadPoolExecutor(ranks) as pool:
        return list(pool.map(run, range(ranks)))


def assert_passed(results, name):
    for failures in results:
        assert failures[name] is None, failures[name]
