"""The nodes in ComfyUI's own main.py. COMFYUI names its folder, and COMFYUI_PYTHON its Python."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import pytest
import torch
from support import ROOT

from torchattn_ops.cli import main
from torchattn_ops.reference import relative_error

pytestmark = pytest.mark.skipif(not os.environ.get("COMFYUI"), reason="COMFYUI is not set")
STEPS, LAYERS = 5, 3  # ComfyUI puts both branches of guidance in one batch
CONTROLS = {
    "method": "sol by position", "tau": 1.3, "keep_percent": 15, "start_percent": 0.0,
    "end_percent": 1.0, "min_tokens": 0, "dense_blocks": "",
}  # fmt: skip


def ours(**controls):
    return "TorchAttnOps", CONTROLS | controls


class Server:
    def __init__(self, folder, port):
        self.folder, self.url = folder, f"http://127.0.0.1:{port}"
        self.opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(self, path, body=None):
        data = body and json.dumps(body).encode()
        with self.opener.open(self.url + path, data, timeout=60) as reply:
            return json.load(reply)

    def log(self):
        return (self.folder / "log").read_text(errors="replace")

    def run(self, kind, *nodes, seed=0):
        """Sample with the model passed through these nodes. Return what was recorded."""
        graph = {"0": {"class_type": "tiny", "inputs": {"kind": kind, "seed": seed}}}
        for at, (name, inputs) in enumerate(nodes):
            graph[f"{at + 1}"] = {"class_type": name, "inputs": inputs | {"model": [f"{at}", 0]}}
        graph["sampler"] = {"class_type": "KSampler", "inputs": {
            "model": [f"{len(nodes)}", 0], "positive": ["0", 1], "negative": ["0", 2],
            "latent_image": ["0", 3], "seed": 1, "steps": STEPS, "denoise": 1,
            "cfg": 1 if kind == "hunyuan" else 2,  # its mask has room for one sample
            "sampler_name": "euler", "scheduler": "simple",
        }}  # fmt: skip
        graph["end"] = {"class_type": "record", "inputs": {"samples": ["sampler", 0]}}
        before, name = len(self.log()), self.ask("/prompt", {"prompt": graph})["prompt_id"]
        for _ in range(1200):
            if history := self.ask(f"/history/{name}"):
                break
            time.sleep(0.1)
        outputs, log = history[name]["outputs"], self.log()[before:]
        if "end" not in outputs:
            raise RuntimeError(log)
        found = json.loads(outputs["end"]["found"][0])
        return found | {"log": log, "values": torch.tensor(found["values"])}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("comfyui")
    (folder / "custom_nodes").mkdir()
    shutil.copy(ROOT / "tests/support/comfyui_nodes.py", folder / "custom_nodes")
    assert main(["comfyui", "install", str(folder)]) == 0
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [
        os.environ.get("COMFYUI_PYTHON", sys.executable), "-m", "torchattn_ops", "run",
        Path(os.environ["COMFYUI"]) / "main.py", "--cpu", "--listen", "127.0.0.1", "--port", port,
        "--base-directory", folder, "--database-url", "sqlite:///:memory:", "--cache-none",
        "--disable-api-nodes",
    ]  # fmt: skip
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log, cwd=ROOT)
    server = Server(folder, port)
    try:
        for _ in range(1800):
            assert process.poll() is None, server.log()
            if "To see the GUI" in server.log():
                break
            time.sleep(0.1)
        yield server
    finally:
        process.terminate()
        process.wait()


def test_it_starts_before_torch_and_finds_the_nodes(server):
    assert "Torch already imported" not in server.log()
    assert "TorchAttnOps" in server.ask("/object_info/TorchAttnOps")
    assert server.ask("/workflow_templates") == {"torchattn-ops-nodes": ["wan_sol"]}


# The length of each model's main stream, and its tokens that are text.
STREAMS = {
    "wan": (320, 0), "flux": (390, 70), "hunyuan": (390, 70), "qwen": (390, 70), "ltx": (320, 0),
    "z_image": (416, 96), "sd3": (390, 70), "sd15": (320, 0), "sdxl": (320, 0), "cosmos": (320, 0),
    "predict2": (320, 0), "anima": (320, 0), "kandinsky": (320, 0), "hidream": (408, 88),
    "hidream_edit": (408, 88), "aura": (398, 78), "omnigen": (390, 70), "hunyuan3d": (390, 70),
}  # fmt: skip


@pytest.mark.parametrize("kind", STREAMS)
def test_each_model_follows_the_schedule_and_keeps_its_text_exact(server, kind):
    exact = server.run(kind)["values"]
    node = ours(start_percent=0.3, end_percent=0.7, dense_blocks="-2")  # steps 2 and 3 of 5
    found = server.run(kind, node)
    assert found["ops"]["sol"] == 2 * (LAYERS - 1)
    for line in ("4 sol", "4 sage before start_percent", "2 sage after end_percent"):
        assert line in " ".join(found["log"].split())
    assert found["log"].count("attention calls of this run") == 1
    assert "not a model that we know" not in found["log"] and "not kept exact" not in found["log"]

    everything = ours(method="sol by content", keep_percent=100, precision="full")
    assert relative_error(server.run(kind, everything)["values"], exact) < 1e-4
    found = server.run(kind, everything, seed=1)
    assert {call["masked"] for call in found["sol"]} == {kind in ("hunyuan", "qwen")}
    (sink,) = {(call["sink_start"] or 0, call["sink_tokens"]) for call in found["sol"]}
    registers = 8 if kind == "aura" else 0  # they do not change with the prompt
    assert found["changed"] == list(range(sink[0] + registers, sum(sink)))
    assert {(call["tokens"], sink[1]) for call in found["sol"]} == {STREAMS[kind]}


def test_a_new_node_is_dense_at_first_and_then_sparse(server):
    declared = server.ask("/object_info/TorchAttnOps")["TorchAttnOps"]["input"]["required"]
    defaults = {name: declared[name][1]["default"] for name in CONTROLS}
    assert (defaults["method"], defaults["min_tokens"]) == ("sol by content", -1)
    ops = server.run("wan", ours(**defaults))["ops"]
    assert ops["sage"] > 0 < ops["sol"] and ops["sage"] + ops["sol"] == STEPS * LAYERS


def test_the_precision_reaches_sage(server):
    exact = server.run("wan")["values"]
    errors = [
        relative_error(server.run("wan", ours(method="sage", precision=p))["values"], exact)
        for p in ("full", "int8", "int8_int8")
    ]
    assert errors[0] < errors[1] < errors[2] < 0.01


def test_sage_and_sla(server):
    exact, found = server.run("wan")["values"], server.run("wan", ours(method="sage"))
    assert found["ops"] == {"sage": STEPS * LAYERS}
    assert 0 < relative_error(found["values"], exact) < 0.01
    calls = server.run("wan", ours(method="sla"))["sol"]
    assert [(call["keep"], call["summaries"]) for call in calls] == [(0.15, False)] * 15


@pytest.mark.parametrize("is_first", [True, False])
def test_it_chains_with_another_attention_node(server, is_first):
    nodes = [ours(dense_blocks="0", dense_attention="comfyui"), ("overwrite", {})]
    found = server.run("wan", *(nodes if is_first else nodes[::-1]))
    assert found["ops"] == {"sol": STEPS * 2}
    assert found["others"] == STEPS * (1 + LAYERS)  # the dense block, and cross-attention


@pytest.mark.parametrize("chains", [True, False])
@pytest.mark.parametrize("is_first", [True, False])
def test_our_dense_node_gets_what_another_authors_sparse_one_declines(server, is_first, chains):
    nodes = [ours(method="sage"), ("other_sparse", {"chains": chains})]
    found = server.run("wan", *(nodes if is_first else nodes[::-1]))
    assert found["ops"] == {"sage": STEPS} and found["others"] == STEPS * 2
    assert "10 host taken by another attention node" in " ".join(found["log"].split())


@pytest.mark.parametrize("is_first", [True, False])
def test_our_dense_node_gets_what_our_sparse_one_declines(server, is_first):
    nodes = [ours(method="sage"), ours(dense_blocks="0", dense_attention="comfyui")]
    found = server.run("wan", *(nodes if is_first else nodes[::-1]))
    assert found["ops"] == {"sage": STEPS, "sol": STEPS * 2}


def test_a_later_node_may_shift_the_schedule(server):
    nodes = ours(start_percent=0.5), ("ModelSamplingSD3", {"shift": 1.0})
    assert server.run("wan", *nodes)["ops"] == {"sage": 3 * LAYERS, "sol": 2 * LAYERS}


def test_a_skipped_block_keeps_its_number(server):
    skip = {"double_layers": "0", "single_layers": "", "scale": 3, "rescaling_scale": 0}
    skip = "SkipLayerGuidanceDiT", skip | {"start_percent": 0, "end_percent": 1}
    assert server.run("ltx", ours(dense_blocks="-1"), skip)["ops"]["sol"] == STEPS * (2 + 1)
    skip[1].update(double_layers="", single_layers="0")
    assert server.run("aura", ours(dense_blocks="-1"), skip)["ops"]["sol"] == STEPS * (2 + 1)


def test_the_later_of_two_of_our_sparse_nodes_wins(server):
    found = server.run("wan", ours(), ours(method="sla"))
    assert [call["summaries"] for call in found["sol"]] == [False] * 15
    assert found["log"].count("calls of this run") == 1


def test_a_run_without_sol_says_why(server):
    found = server.run("wan", ours(min_tokens=12288))
    assert not found["ops"] and "never ran: 320 tokens, fewer than min_tokens" in found["log"]
    with pytest.raises(RuntimeError, match="dense_blocks must be"):
        server.run("wan", ours(dense_blocks="first"))


@pytest.mark.parametrize("before", [[], [ours()]], ids=["alone", "after the other node"])
def test_the_probe_changes_nothing_and_writes_a_setting_that_the_node_reads(server, before):
    probe = "TorchAttnOpsProbe", {"max_error": 0.5, "filename_prefix": f"found{len(before)}"}
    expected, found = server.run("flux", *before), server.run("flux", *before, probe)
    assert torch.equal(found["values"], expected["values"]) and found["ops"] == expected["ops"]
    assert "Flux: 390 tokens" in found["log"] and "layer 2, call 3" in found["log"]
    (path,) = (server.folder / "output").glob(f"found{len(before)}_*.json")
    assert path.with_suffix(".png").is_file()
    server.run("flux", ours(setting_file=path.name))
    path.write_text('{"keep": {"2": 0.5}, "dense_steps": "40%", "dense_layers": [0]}')
    calls = server.run("flux", ours(setting_file=f'"{path}"'))["sol"]
    assert [call["keep"] for call in calls] == [None, 0.5] * 3
