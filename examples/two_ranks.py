"""Split attention between ranks, by tokens and by heads, and compare with one process.

torchrun --standalone --nproc-per-node 2 examples/two_ranks.py

It uses one GPU for each rank where there are enough, and otherwise the CPU.
"""

import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import torchattn_ops
from torchattn_ops.distributed import ulysses_sage, ulysses_sol


def report(name: str, out: torch.Tensor, expected: torch.Tensor) -> None:
    difference = (out - expected).norm() / expected.norm()
    dist.all_reduce(difference, dist.ReduceOp.MAX)
    if dist.get_rank() == 0:
        print(f"{name}: relative difference from one process {difference:.6f}")


def main() -> None:
    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = "cuda" if on_gpus else "cpu"
    if on_gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if on_gpus else "gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)  # every rank makes the same [B, T, H, D] inputs
    q, k, v = torch.randn(3, 1, 1001, 4, 64).to(device)

    mine = [x.tensor_split(ranks, dim=1)[rank] for x in (q, k, v)]
    expected = torchattn_ops.sol(q, k, v, tau=1.0).tensor_split(ranks, dim=1)[rank]
    report("Sol, split by tokens", ulysses_sol(*mine, tau=1.0), expected)

    whole, own = k.clone().requires_grad_(), mine[1].clone().requires_grad_()
    options = {"window": (128, 0), "tensor_layout": "NHD", "precision": "full"}
    torchattn_ops.sage(q, whole, v, **options).square().sum().backward()
    ulysses_sage(mine[0], own, mine[2], **options).square().sum().backward()
    report("k's gradient, split by tokens", own.grad, whole.grad.tensor_split(ranks, dim=1)[rank])

    mesh = init_device_mesh(device, (ranks,))
    sharded = [distribute_tensor(x, mesh, [Shard(2)]) for x in (q, k, v)]
    out = torchattn_ops.sage(*sharded, tensor_layout="NHD").full_tensor()
    report("Sage, split by heads", out, torchattn_ops.sage(q, k, v, tensor_layout="NHD"))
    dist.barrier()  # gloo can abort if a process exits while it still holds a tensor
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
