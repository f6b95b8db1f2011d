"""What bench, tune and doctor do only on a GPU."""

import json

import pytest
import torch
from support import needs_gpu, run_python

from torchattn_ops.cli import main
from torchattn_ops.core.tuning.profile import Profile
from torchattn_ops.measure.contenders import OURS, Contender
from torchattn_ops.measure.runner import JobContext
from torchattn_ops.measure.tune.measurement import OK, Measurement
from torchattn_ops.measure.tune.sizes import Scale, case_of
from torchattn_ops.reference import TOLERANCE

pytestmark = needs_gpu
SCALE = Scale(1e10, 2**24, 4096)


def test_bench_replays_decode_as_a_graph(capsys):
    options = "--budget-ms 1 --device cuda --dsv4-shape 2,1 --no-peers --json"
    assert main(["bench", *options.split()]) == 0
    rows = json.loads(capsys.readouterr().out)["results"]
    assert [(row["graph_replay"], row["failure"]) for row in rows] == [(True, None)] * 2
    assert rows[1]["error"] < TOLERANCE["full"]


@pytest.mark.parametrize(
    "case", [SCALE.dsv4("fp8", 4), SCALE.full(case_of("sol", 128), 4096, 4096)], ids=str
)
def test_tune_checks_and_times_a_graph_and_a_long_sol(case):
    ours = Contender("portable", OURS, "auto", "triton", route="portable")
    [result] = (
        Measurement(case, (ours,), Profile(), 1.0).run(JobContext(torch.device("cuda", 0))).values()
    )
    assert result.status == OK and result.rounds_ms, result


def test_doctor_passes_on_this_gpu():
    assert " 0 failed" in run_python("-m", "torchattn_ops", "doctor").stdout
