"""A compiled video-style transformer block, with SDPA, Sage and Sol as its attention."""

import argparse
import shutil
import statistics
import time

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import torchattn_ops  # registers torch.ops.rocmattn

HEAD_DIM = 128


class Block(nn.Module):
    def __init__(self, heads: int) -> None:
        super().__init__()
        width = heads * HEAD_DIM
        self.norm, self.qkv = nn.LayerNorm(width), nn.Linear(width, 3 * width)
        self.project = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )

    def forward(self, x: Tensor, attention: str) -> tuple[Tensor, Tensor]:
        """The block's output, and that of its attention."""
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, -1, HEAD_DIM)).unbind(2)  # [B, T, H, D]
        if attention == "sage":
            mixed = torch.ops.rocmattn.sage(q, k, v, tensor_layout="NHD")
        elif attention == "sol":
            mixed = torch.ops.rocmattn.sol(q, k, v, tau=1.0)
        else:
            mixed = F.scaled_dot_product_attention(*(t.transpose(1, 2) for t in (q, k, v)))
            mixed = mixed.transpose(1, 2)
        x = x + self.project(mixed.flatten(2))
        return x + self.mlp(x), mixed


def video_tokens(tokens: int, width: int) -> Tensor:
    """Features that drift slowly from token to token, as a video's do, plus noise."""
    scenes = F.interpolate(torch.randn(1, width, tokens // 256 + 2), tokens, mode="linear")
    return scenes.transpose(1, 2).contiguous() + 0.3 * torch.randn(1, tokens, width)


@torch.no_grad()
def main() -> None:
    gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=32760 if gpu else 8192)
    tokens, heads = parser.parse_args().tokens, 12 if gpu else 2
    device, dtype = ("cuda", torch.bfloat16) if gpu else ("cpu", torch.float32)

    torch.manual_seed(0)
    x = video_tokens(tokens, heads * HEAD_DIM).to(device, dtype)
    # On a CPU, Inductor needs a C++ compiler; tracing alone needs none.
    compiler = "inductor" if gpu or has_cpp_compiler() else "aot_eager"
    block = torch.compile(Block(heads).to(device, dtype), fullgraph=True, backend=compiler)
    name = torch.cuda.get_device_name() if gpu else "the CPU"
    print(f"{tokens} tokens, {heads} heads, {dtype}, on {name}; compiling with {compiler} ...")

    def timed(attention: str) -> float:
        start = time.perf_counter()
        block(x, attention)[0][0, 0, 0].item()  # waits for the GPU
        return time.perf_counter() - start

    print(f"{'':6}{'backend':15}{'attention error':>16}{'block time':>14}{'speed':>8}")
    for attention in ("sdpa", "sage", "sol"):
        torchattn_ops.reset_call_counts()
        mixed = block(x, attention)[1].float()
        seconds = statistics.median(timed(attention) for _ in range(9 if gpu else 3))
        if attention == "sdpa":
            exact, baseline = mixed, seconds
        backend = ",".join(used for _, used in torchattn_ops.call_counts()) or "native"
        error = (mixed - exact).norm() / exact.norm()
        speed = f"{seconds * 1e3:11.1f} ms{baseline / seconds:7.2f}x"
        print(f"{attention:6}{backend:15}{error:16.4f}{speed}")
    if not gpu:
        print("On a CPU, Sage only shows its rounding: it gains speed from a GPU's matrix units.")


def has_cpp_compiler() -> bool:
    return any(map(shutil.which, ("g++", "clang++", "cl")))


if __name__ == "__main__":
    main()
