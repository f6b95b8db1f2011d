"""Export a model, move its attention onto Sage, save it, and run it in a new process.

python examples/export_and_load.py
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F

import torchattn_ops  # the process that loads a program needs this import too: it registers the ops

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class SelfAttention(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.qkv = torch.nn.Linear(256, 3 * 256, device=DEVICE)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, 4, 64)).permute(2, 0, 3, 1, 4)
        return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)


def save(path: Path) -> None:
    example = torch.randn(1, 512, 256, device=DEVICE)
    shapes = {"x": {1: torch.export.Dim("tokens")}}
    program = torch.export.export(SelfAttention(), (example,), dynamic_shapes=shapes)
    program = torchattn_ops.replace_sdpa(program, min_tokens=0)
    torch.export.save(program, path)
    ops = [str(node.target) for node in program.graph.nodes if "rocmattn" in str(node.target)]
    print(f"saved a program that calls {', '.join(ops)}", flush=True)


@torch.no_grad()
def load(path: Path) -> None:
    loaded, model = torch.export.load(path).module(), SelfAttention()
    for tokens in (300, 1000):
        x = torch.randn(1, tokens, 256, device=DEVICE)
        torchattn_ops.reset_call_counts()
        out, exact = loaded(x), model(x)
        ((op, backend),) = torchattn_ops.call_counts()
        error = (out - exact).norm() / exact.norm()
        print(f"{tokens} tokens: {op} ran on {backend}, relative error {error:.4f}")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        load(Path(sys.argv[1]))
    else:
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder) / "attention.pt2"
            save(file)
            subprocess.run([sys.executable, __file__, file], check=True)
