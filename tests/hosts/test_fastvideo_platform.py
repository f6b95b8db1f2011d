"""The fastvideo_kernel stand-in lets FastVideo choose VSA on ROCm."""

import importlib
import sys
import types

import torch

from torchattn_ops.integrations import install_stand_ins


def test_fastvideos_rocm_platform_gains_the_vsa_backends_until_the_undo(monkeypatch):
    class RocmPlatform:
        @classmethod
        def get_attn_backend_cls(cls, selected_backend, head_size, dtype):
            return "its own answer"

    def answer(name):
        backend = name and types.SimpleNamespace(name=name)
        return rocm.RocmPlatform.get_attn_backend_cls(backend, 128, torch.bfloat16)

    rocm = types.ModuleType("fastvideo.platforms.rocm")
    rocm.RocmPlatform = RocmPlatform
    monkeypatch.setitem(sys.modules, rocm.__name__, rocm)
    with install_stand_ins():
        with install_stand_ins(also=["fastvideo_kernel"]):
            assert answer("VIDEO_SPARSE_ATTN").endswith(".VideoSparseAttentionBackend")
            assert answer("VIDEO_SPARSE_ATTN_H3").endswith(".MiniMaxH3VSABackend")
            assert answer("TORCH_SDPA") == answer(None) == "its own answer"
            aiter = importlib.import_module("aiter")
        assert rocm.RocmPlatform is RocmPlatform
        assert hasattr(aiter, "gfx1201_sol_attention")  # a later patch, of another stand-in
