"""Which GPU the commands use, on machines that have several."""

import argparse
from types import SimpleNamespace

import pytest
import torch

from torchattn_ops.cli.arguments import add_device_option
from torchattn_ops.core import target
from torchattn_ops.measure.bench import report
from torchattn_ops.measure.environment import default_device, describe_environment


def amd(arch, units, **more):
    return SimpleNamespace(
        name="AMD Radeon", gcnArchName=arch, multi_processor_count=units, total_memory=2**34, **more
    )


def nvidia(major, units):
    return SimpleNamespace(
        name="NVIDIA", major=major, minor=0, multi_processor_count=units, total_memory=2**34
    )


@pytest.fixture
def plug_in(monkeypatch):
    def plug(*gpus):
        monkeypatch.setattr(torch.version, "hip", "7.2" if "AMD" in str(gpus) else None)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(gpus))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(gpus))
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: gpus[device.index])
        monkeypatch.setattr(target, "_detect", target._detect.__wrapped__)

    return plug


MACHINES = {
    "flagged": ([amd("gfx1100", 50, is_integrated=1), amd("gfx1101", 30, is_integrated=0)], 1),
    "no flag": ([amd("gfx1151", 20), amd("gfx1200", 16)], 1),
    "flag unset": ([amd("gfx1151", 20, is_integrated=0), amd("gfx1200", 16, is_integrated=0)], 1),
    "both flagged": ([amd("gfx1103", 6, is_integrated=1), amd("gfx1201", 32, is_integrated=1)], 1),
    "overridden name": ([amd("gfx1100", 1), amd("gfx1100", 30)], 1),
    "an older card": ([amd("gfx1103", 6), amd("gfx1030", 40)], 1),
    "an older card too": ([amd("gfx1030", 40), amd("gfx1201:xnack-", 32)], 1),
    "twins": ([amd("gfx1036", 1), amd("gfx1201", 32), amd("gfx1201", 32)], 1),
    "only integrated": ([amd("gfx1151", 20, is_integrated=1)], 0),
    "CUDA's order": ([nvidia(9, 78), nvidia(8, 108)], 0),
}


@pytest.mark.parametrize("machine", MACHINES)
def test_the_default_is_the_card(plug_in, machine):
    gpus, index = MACHINES[machine]
    plug_in(*gpus)
    assert default_device() == torch.device("cuda", index)


def test_without_a_gpu_the_default_is_the_cpu(plug_in):
    plug_in()
    assert default_device() == torch.device("cpu")


@pytest.mark.parametrize(
    ("arguments", "chosen"),
    [("", "cuda:1"), ("--device cuda", "cuda:1"), ("--device cuda:0", "cuda:0")],
)
def test_the_option(plug_in, arguments, chosen):
    plug_in(amd("gfx1036", 1), amd("gfx1201", 32))
    parser = argparse.ArgumentParser()
    add_device_option(parser)
    assert parser.parse_args(arguments.split()).device == torch.device(chosen)


def test_a_report_lists_every_gpu(plug_in, capsys):
    plug_in(amd("gfx1036", 1), amd("gfx1201", 32))
    facts = describe_environment(default_device())
    report.print_tables(facts | {"dtype": "", "timer": ""}, [])
    lines = capsys.readouterr().out.splitlines()
    assert "cuda:0: AMD Radeon, gfx1036, 16 GiB, integrated" in lines
    assert "cuda:1: AMD Radeon, gfx1201, 16 GiB (used here)" in lines
