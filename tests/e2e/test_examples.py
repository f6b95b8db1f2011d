"""The programs in examples/ run, and print what they should."""

import json
import math
import re
import runpy
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from support import DEVICE, ROOT, run_python
from support.hosts import fetch, ops_run

from torchattn_ops.integrations import enable_diffusers
from torchattn_ops.reference import TOLERANCE


@pytest.fixture
def example(monkeypatch, capsys):
    """Runs an example in this process, which saves importing its libraries again."""

    def run(name, *args):
        monkeypatch.setattr(sys, "argv", [name, *map(str, args)])
        try:
            with torch.enable_grad():
                runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        except SystemExit as end:
            assert not end.code
        return capsys.readouterr().out

    monkeypatch.syspath_prepend(ROOT / "examples")  # as Python does for a script
    torch.compiler.reset()
    yield run
    torch.set_default_device(None)
    vars(torch._GLOBAL_DEVICE_CONTEXT).clear()  # or torch 2.9 could not tell its default device


def row(output, name):
    """The figures on the line that starts with `name`, and its call counts by op."""
    (line,) = (line.removeprefix(name) for line in output.splitlines() if line.startswith(name))
    counts = {op: int(count) for op, count in re.findall(r"\('(\w+)', '\w+'\): (\d+)", line)}
    return [float(number) for number in re.findall(r"-?\d+\.\d+", line)], counts


def test_quickstart():
    lines = run_python(ROOT / "examples/quickstart.py", "--tokens", 1024).stdout.splitlines()
    rows = {line.split()[0]: line.split() for line in lines if line.startswith(("sage", "sol"))}
    for _, backend, error, *_ in rows.values():
        assert (backend == "torch") == (DEVICE.type == "cpu")
        assert 0 < float(error) < 0.25
    assert set(rows) == {"sage", "sol"}


def test_dinov2(example, tmp_path):
    pytest.importorskip("skimage")
    pytest.importorskip("matplotlib")
    picture = tmp_path / "features.png"
    output = example(
        "dinov2.py", "--model", fetch("facebook/dinov2-small"), "--size", 280, "--tau", 0,
        "--precision", "int8", "--compile", "eager", "--picture", picture,
    )  # fmt: skip
    (cosine, *_), counts = row(output, "Sage int8")
    assert counts == {"sage": 12}
    assert cosine >= 0.999
    (cosine, *_), counts = row(output, "Sol tau 0")
    assert counts == {"sol": 12}
    assert 0.95 < cosine < 1
    assert picture.read_bytes().startswith(b"\x89PNG")


@pytest.fixture(scope="module")
def vjepa2(tmp_path_factory):
    """A folder with its first eight layers."""
    pytest.importorskip("av")
    pytest.importorskip("matplotlib")
    whole, first_layers = fetch("facebook/vjepa2-vitl-fpc64-256"), tmp_path_factory.mktemp("model")
    from transformers import AutoModel

    AutoModel.from_pretrained(whole, num_hidden_layers=8).save_pretrained(first_layers)
    return first_layers


def test_vjepa2(example, vjepa2, tmp_path):
    picture = tmp_path / "errors.png"
    output = example(
        "vjepa2.py", "--model", vjepa2, "--frames", 4,
        "--keep", 0.35, "--shares", 0.35, "--taus", "--every", 4, "--picture", picture,
    )  # fmt: skip
    (share, cosine), counts = row(output, "content")
    (larger_share, by_position), _ = row(output, "position")
    assert counts == {"sol": 8}
    assert share == 3 / 8 < larger_share and by_position < cosine < 1
    assert picture.read_bytes().startswith(b"\x89PNG")


def test_vjepa2_keeps_a_probed_budget_on_other_clips(example, vjepa2, tmp_path):
    output = example(
        "vjepa2.py", "--model", vjepa2, "--frames", 4,
        "--max-error", 0.2, "--picture", tmp_path / "errors.png",
    )  # fmt: skip
    for clip in ("  carphone_pristine", "  bikes"):
        (worst, _), counts = row(output, clip)
        assert worst <= 0.2
        if DEVICE.type == "cpu":  # a GPU asks for the fastest, which is dense at this length
            assert counts["sol"] > 4


def test_language_model(example):
    model = fetch("HuggingFaceTB/SmolLM2-135M-Instruct")
    output = example(
        "language_model.py", "--model", model, "--tokens", 256, "--new-tokens", 2,
        "--precision", "int8",
    )  # fmt: skip
    (_, percent), counts = row(output, "Sage int8")
    assert counts == {"sage": 30}
    assert abs(percent) < 1
    assert ops_run() == {"sage": 3 * 30}
    assert output.count("The capital of France is Paris") == 2


def test_lora(example, tmp_path):
    pytest.importorskip("peft")
    model, text = fetch("HuggingFaceTB/SmolLM2-135M-Instruct"), tmp_path / "text.txt"
    text.write_text("A short text is soon learned by heart, even with an adapter of low rank.")
    output = example(
        "lora.py", "--model", model, "--text", text, "--tokens", 17, "--batch", 1, "--steps", 3,
        "--learning-rate", 2e-3, "--precision", "full", "--dtype", "float32", "--save", tmp_path,
    )  # fmt: skip
    (first, *_, last), _ = row(output, "Sage full loss")
    (largest_percent, _), counts = row(output, "Sage full gap")
    assert counts == {"sage": 3 * 30, "sage_backward": 3 * 30}
    assert last < 0.8 * first and largest_percent < 1
    assert (tmp_path / "adapter_model.safetensors").exists()


def test_distil_sla(example, tmp_path):
    data = pytest.importorskip("skimage.data")
    whole = fetch("facebook/dinov2-small")
    from transformers import AutoModel

    first_layers = {"num_hidden_layers": 2, "out_features": ["stage2"], "out_indices": [2]}
    AutoModel.from_pretrained(whole, **first_layers).save_pretrained(tmp_path)
    photo = Path(data.data_dir) / "astronaut.png"  # so few steps teach little about any other
    output = example(
        "distil_sla.py", "--model", tmp_path, "--images", photo, photo, "--held-out", 1,
        "--size", 224, "--keep", 0.2, "--steps", 8, "--batch", 1, "--learning-rate", 1e-6,
    )  # fmt: skip
    assert row(output, "trained")[1] == {"sol": 8 * 2, "sol_backward": 8 * 2}
    (before, *_), (after, *_) = (row(output, name)[0] for name in ("before", "after"))
    assert after < 0.98 * before


def test_capture_activations_of_a_language_model(example, tmp_path):
    model, file = fetch("EleutherAI/pythia-160m"), tmp_path / "text.pt"
    output = example("capture_activations.py", file, "--model", model, "--tokens", 64)
    assert "12 heads, 64 tokens" in output and torch.load(file, weights_only=True)["is_causal"]


def test_capture_activations_of_vjepa2(example, vjepa2, tmp_path):
    options = "--model", vjepa2, "--frames", 2, "--layers", 3
    assert "3 heads, 256 tokens" in example("capture_activations.py", tmp_path / "v.pt", *options)


STEP_CALLS = {
    "sdxl": {"sol": 11}, "flux-512": {"sol": 3}, "z-image": {"sol": 3, "sage": 4},
    "qwen-image": {"sol": 3}, "wan": {"sol": 3}, "h3": {"sol": 3, "sage": 2},
    "hunyuan": {"sol": 3, "sage": 2},
}  # fmt: skip


@pytest.mark.parametrize("model", STEP_CALLS)
def test_model_step(example, model):
    pytest.importorskip("diffusers")
    output = example("model_step.py", model, "--turns", 1, "--min-tokens", 0)
    assert row(output, "sol=True")[1] == STEP_CALLS[model] and "dense_steps" in output


def test_wan(example):
    pytest.importorskip("diffusers")
    output = example("wan.py", "--size", "tiny", "--steps", 4)
    assert "randomly initialised" in output
    (*_, error), counts = row(output, "sage")
    assert counts == {"sage": 16}
    assert 0 < error < 0.01
    assert row(output, "sol")[1] == {"sage": 12, "sol": 4}


def test_wan_compiled_from_a_checkpoint(example, tmp_path):
    model = pytest.importorskip("diffusers").WanTransformer3DModel(
        num_attention_heads=1, num_layers=3, ffn_dim=16, text_dim=16
    )
    model.save_pretrained(tmp_path / "transformer")
    output = example(
        "wan.py", "--size", "tiny", "--steps", 3, "--checkpoint", tmp_path, "--attention", "sol",
        "--guidance", 1, "--compile", "model", "--compile-backend", "eager",
    )  # fmt: skip
    assert "randomly initialised" not in output
    assert row(output, "sol")[1] == {"sage": 7, "sol": 2}


def compared(output, name):
    """The PSNR and the call counts of one of compare_pipeline.py's columns."""
    return float(output.split(f"\n{name}: ")[1].split()[0]), row(output, f"{name}:")[1]


@pytest.mark.filterwarnings("ignore:.*not in the table of models")
def test_compare_pipeline_on_a_pretrained_image_model(example, tmp_path):
    pytest.importorskip("diffusers")
    model = fetch("google/ddpm-cifar10-32", "diffusion_pytorch_model.safetensors")
    output = example(
        "compare_pipeline.py", model, "--pipeline", "DDIMPipeline", "--dtype", "float32",
        "--steps", 3, "--runs", 1, "--sol", 0.25, "--picture", tmp_path / "pictures.png",
    )  # fmt: skip
    (dense, dense_calls), (sparse, calls) = (compared(output, x) for x in ("Sage", "sol=0.25"))
    assert dense_calls == {"sage": 3 * 6} and calls["sol"] > 0
    assert 20 < sparse < dense < math.inf and dense > 50
    assert "3  sage   not the main stream" in output


def tiny_wan_pipeline():
    diffusers, transformers = pytest.importorskip("diffusers"), pytest.importorskip("transformers")
    from tokenizers import Tokenizer, models

    words = Tokenizer(models.WordLevel({"<pad>": 0, "cat": 1}, unk_token="<pad>"))
    text = transformers.UMT5Config(vocab_size=2, d_model=16, d_kv=8, d_ff=8, num_layers=1)
    return diffusers.WanPipeline(
        tokenizer=transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>"),
        text_encoder=transformers.UMT5EncoderModel(text).eval(),
        vae=diffusers.AutoencoderKLWan(base_dim=2, dim_mult=[1, 1, 1, 1], num_res_blocks=1),
        transformer=diffusers.WanTransformer3DModel(
            num_attention_heads=1, num_layers=2, ffn_dim=16, text_dim=16
        ),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
    )


def test_compare_pipeline_on_a_video_model(example, tmp_path):
    pipe = tiny_wan_pipeline()
    pipe.save_pretrained(tmp_path / "wan")
    pipe = type(pipe).from_pretrained(tmp_path / "wan")  # loaded weights can round differently
    setting, picture = tmp_path / "sla.json", tmp_path / "frames.png"
    setting.write_text('{"dynamic_sparse_attn_setting": {"operator": "fa4"}}')
    call = {"height": 128, "width": 192, "num_frames": 5, "guidance_scale": 1}
    output = example(
        "compare_pipeline.py", tmp_path / "wan", "--prompt", "cat", "--steps", 2, "--seed", 7,
        "--call", json.dumps(call), "--sol", setting, "--dtype", "float32",
        "--rows", 3, "--picture", picture,
    )  # fmt: skip
    assert compared(output, "plain") == (math.inf, {})
    psnr, counts = compared(output, f"sol={setting}")
    assert counts == {"sol": 2 * 2} and "4  sla" in output  # without the warm-up's

    def video():
        seeded = torch.Generator().manual_seed(7)
        return pipe.to(DEVICE)("cat", num_inference_steps=2, generator=seeded, **call).frames[0]

    plain = video()
    with enable_diffusers(pipe, setting):
        sparse = video()
    assert psnr == pytest.approx(-10 * math.log10(np.square(sparse - plain).mean()), abs=0.06)
    sheet = np.asarray(pytest.importorskip("PIL.Image").open(picture))
    labels, cells = sheet[: -3 * 132], sheet[-3 * 132 :].reshape(3, 132, 4, 196, 3)
    for column, frames in ((0, plain), (3, sparse)):
        assert np.array_equal(cells[:, :128, column, :192], (frames[::2] * 255).round())
    assert labels.min() < 64


@pytest.mark.parametrize("mistake", ["--sol=20", "--sol=nowhere.json", "--call=[1]", "--runs=0"])
def test_compare_pipeline_names_a_mistake_before_it_loads(example, capsys, tmp_path, mistake):
    pytest.importorskip("diffusers")
    with pytest.raises(AssertionError, match="SystemExit"):
        example("compare_pipeline.py", tmp_path, mistake)
    assert f"error: {mistake.split('=')[0]} " in capsys.readouterr().err


@pytest.mark.parametrize("dim", [512, 64], ids=["fp8", "bf16"])
def test_dsv4_decode(example, dim):
    output = example("dsv4_decode.py", "--steps", 150, "--heads", 8, "--dim", dim, "--topk", 32)
    assert "128 window +  32 compressed rows" in output
    assert row(output, "worst error")[0][0] <= TOLERANCE["full"]
    (error, against_bf16), _ = row(output, "step   149")
    assert error < against_bf16 < 0.06 if dim == 512 else error == against_bf16
    calls = 2 if DEVICE.type == "cuda" else 151
    assert ops_run() == Counter(
        dsv4_indexer=calls, sparse_dsv4=calls, write_fp8_pages=2 * calls * (dim == 512)
    )


def test_deepseek_v4(example):
    pytest.importorskip("transformers", minversion="5.9")
    output = example("deepseek_v4.py", "--tokens", 200, "--new-tokens", 3, "--heads", 2)
    assert "randomly initialised" in output and "the same tokens" in output
    assert row(output, "rocmattn")[1] == {"sparse_dsv4": 3 * 3, "dsv4_indexer": 3}
    assert not row(output, "eager")[1]
    assert row(output, "largest difference")[0][0] < 1e-4
