"""The replacement of FreeToken's kernels, in a package with its module paths and signatures."""

import importlib
import signal
import sys
from types import SimpleNamespace

import pytest
import torch
from support import DEVICE, assert_close, dsv4_inputs, run_python
from support.hosts import ops_run

import torchattn_ops
from torchattn_ops import reference
from torchattn_ops.adapters import optional
from torchattn_ops.core.target import target_of
from torchattn_ops.integrations import install_stand_ins

KERNEL = "freetoken.kernel.triton.dsv4.sparse_attn"
SOURCE = """
def sparse_attn_paged(
    q, window_pool, cmp_pool, attn_sink, topk_idxs, n_window, softmax_scale, cmp_counts=None
):
    return "theirs"
"""
BACKEND = f"""
def attend(*args, **kwargs):
    from {KERNEL} import sparse_attn_paged
    return sparse_attn_paged(*args, **kwargs)
"""
PACKED_KERNEL = "freetoken.kernel.triton.dsv41.sparse_attn"
MODULES = {
    "freetoken.__init__": BACKEND,
    KERNEL: SOURCE,
    PACKED_KERNEL: """
def sparse_attn_packed(
    q, window_pool, win_fmt, cmp_pool, cmp_fmt, attn_sink, topk_idxs, n_window, softmax_scale,
    cmp_counts=None
): ...
""",
    "freetoken.core": "page_size = 32\nget_global_ctx = lambda: __import__('freetoken').core",
    "freetoken.attention.dsv4_sparse": """
class Mixin:
    def indexer_prefill_logits(self, q, keys, weights): return "theirs"
    def indexer_decode_scores(self, q, weights, valid, n_stage, ratio, layer_id): ...
    def indexer_select_prefill(self, scores, *, start_pos, seqlen, ratio, topk, offset): ...
    def indexer_select_decode(self, scores, *, valid, topk, offset): return "theirs"

class DSV4SparseAttnBackend(Mixin): ...
""",
    "freetoken.attention.dsv41_sparse": """
class DSV41SparseAttnBackend:
    def indexer_logits(self, q, weights, source, locs, ratio, live, T=None, candidates=None):
        return "theirs"

    @staticmethod
    def select_topk(scores, live, topk): return "theirs"
""",
}


@pytest.fixture
def kernel_file(tmp_path, monkeypatch):
    files = {name: tmp_path.joinpath(*name.split(".")).with_suffix(".py") for name in MODULES}
    for name, file in files.items():
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(MODULES[name])
    monkeypatch.syspath_prepend(tmp_path)
    yield files[KERNEL]
    for name in [name for name in sys.modules if name.partition(".")[0] == "freetoken"]:
        del sys.modules[name]


@pytest.mark.parametrize("is_imported", [False, True])
def test_the_kernel_is_ours_until_the_undo(kernel_file, backend, monkeypatch, is_imported):
    monkeypatch.setenv("TORCHATTN_OPS_BACKEND", backend.name)
    attend, args = importlib.import_module("freetoken").attend, [*dsv4_inputs(), 0.2]
    counts = torch.tensor([[3], [40]], dtype=torch.int32, device=DEVICE)
    if is_imported:
        assert attend(*args) == "theirs"
    with install_stand_ins():
        assert_close(attend(*args, cmp_counts=counts), reference.sparse_dsv4(*args, counts))
        peer = optional.load(KERNEL, target_of(DEVICE))  # as `bench` gets it
        assert peer.sparse_attn_paged(*args) == "theirs"
    assert attend(*args) == "theirs"
    assert torchattn_ops.call_counts() == {("sparse_dsv4", backend.name): 1}


def test_the_kernel_stays_after_an_undo_or_if_asked(kernel_file, monkeypatch):
    install_stand_ins().undo()
    monkeypatch.setenv("TORCHATTN_OPS_NO_STAND_IN", "freetoken")
    with install_stand_ins():
        assert importlib.import_module("freetoken").attend(*dsv4_inputs(), 0.2) == "theirs"
    assert not ops_run()


def test_a_kernel_with_other_parameters_is_not_replaced_blindly(kernel_file):
    kernel_file.write_text(SOURCE.replace("=None", "=None, softcap=0"))
    with install_stand_ins():
        for _ in range(2):
            with pytest.raises(RuntimeError, match=r"softcap.*NO_STAND_IN=freetoken"):
                importlib.import_module(KERNEL)
    importlib.import_module(KERNEL)
    path = list(sys.path)
    with pytest.raises(RuntimeError, match="softcap"):
        install_stand_ins()
    assert sys.path == path


def rows_in(name):
    return SimpleNamespace(name=name)


def test_v41s_attention(kernel_file, backend, monkeypatch):
    monkeypatch.setenv("TORCHATTN_OPS_BACKEND", backend.name)
    pools = [torch.zeros(40, size, dtype=torch.uint8, device=DEVICE) for size in (528, 288)]
    for pool in pools:
        rows = torch.randn(40, 512, device=DEVICE).bfloat16()
        torchattn_ops.write_fp8_pages(pool, rows, torch.arange(40, device=DEVICE))
    q, sink = torch.randn(2, 1, 4, 512, device=DEVICE).bfloat16(), torch.randn(4, device=DEVICE)
    slots = torch.randint(-1, 40, (2, 1, 24), dtype=torch.int32, device=DEVICE)
    rest = (sink, slots, 8, 0.05, torch.tensor([[3], [16]], dtype=torch.int32, device=DEVICE))
    with install_stand_ins():
        attend = importlib.import_module(PACKED_KERNEL).sparse_attn_packed
        window = (q, pools[0], rows_in("fp8_e8m0_b32"), pools[1])
        out = attend(*window, rows_in("fp4_e4m3_b16"), *rest)
        with pytest.raises(RuntimeError, match=r"rows in int4.*NO_STAND_IN=freetoken"):
            attend(*window, rows_in("int4"), *rest)
    assert_close(out, reference.sparse_dsv4(q, *pools, *rest))
    assert torchattn_ops.call_counts()["sparse_dsv4", backend.name] == 1


@pytest.fixture
def attention(kernel_file, backend, monkeypatch):
    """Makes a backend of FreeToken's, by its model, with the stand-ins in force."""

    def make(model):
        importlib.import_module("freetoken.core")
        module = importlib.import_module(f"freetoken.attention.{model}_sparse")
        return getattr(module, f"{model.upper()}SparseAttnBackend")()

    monkeypatch.setenv("TORCHATTN_OPS_BACKEND", backend.name)
    with install_stand_ins():
        yield make


def queries(*shape):
    """Indexer queries and their weights. The scores of such whole numbers are exact."""
    return [torch.randint(-3, 4, (*shape, *d), device=DEVICE).bfloat16() for d in ([128], [])]


def scattered_locs():
    """Two sequences of three pages, out of order, in a table of four."""
    locs = torch.tensor([[4, 0, 2, 0], [5, 3, 1, 0]])[..., None] * 32 + torch.arange(32)
    locs[:, 3] = -1
    return locs.flatten(1).to(DEVICE)


def scores_by_locs(q, weights, pool, locs, ratio, live):
    """The exact scores [b, m, n], with each key found through its own loc."""
    keys = [pool[row[::ratio] // ratio] for row in locs]
    each = zip(q, keys, weights, [None] * len(q), live, strict=True)
    return torch.stack([reference.dsv4_indexer_scores(*args) for args in each])


def best(scores, topk):
    return reference.best_columns(scores.flatten(0, 1), topk).unflatten(0, scores.shape[:2])


@pytest.mark.parametrize(("start", "tokens", "offset"), [(0, 3, 0), (0, 14, 0), (32, 21, 100)])
def test_v4s_indexer_in_prefill(attention, backend, start, tokens, offset):
    ours, (q, weights) = attention("dsv4"), queries(1, tokens, 4)
    keys = queries(1, (start + tokens) // 4)[0]
    scores = ours.indexer_prefill_logits(q, keys, weights)
    picks = ours.indexer_select_prefill(
        scores, start_pos=start, seqlen=tokens, ratio=4, topk=6, offset=offset
    )
    assert picks.shape == (1, tokens, min(6, keys.shape[1]))
    if keys.numel():
        live = (start + 1 + torch.arange(tokens, device=DEVICE)) // 4
        wanted = reference.dsv4_indexer(q[0], keys[0], weights[0], None, live, topk=picks.shape[2])
        assert torch.equal(picks[0], torch.where(wanted < 0, -1, wanted + offset))
        assert torchattn_ops.call_counts() == {("dsv4_indexer", backend.name): 1}


def test_v4s_indexer_in_decode(attention, backend):
    ours, (q, weights), locs = attention("dsv4"), queries(2, 1, 4), scattered_locs()
    pool, live = queries(6 * 8 + 3)[0], torch.tensor([[4], [19]], device=DEVICE)
    ours.compress_pool, ours.snapshot = lambda *key: {(7, "idx"): pool}[key], lambda: locs
    for staged in (19, 32):  # as without a CUDA graph, and under one
        scores = ours.indexer_decode_scores(q[:, 0], weights[:, 0], live[:, 0], staged, 4, 7)
        picks = ours.indexer_select_decode(
            scores.view(2, 1, staged), valid=live[:, 0], topk=6, offset=0
        )
        assert torch.equal(picks, best(scores_by_locs(q, weights, pool, locs, 4, live), 6))
    assert torchattn_ops.call_counts() == {("dsv4_indexer", backend.name): 2}


@pytest.mark.parametrize(("sequences", "tokens", "ratio"), [(2, 1, 2), (1, 5, 1)])
def test_v41s_indexer(attention, backend, sequences, tokens, ratio):
    ours, (q, weights) = attention("dsv41"), queries(sequences, tokens, 4)
    pool = torch.randint(256, (6 * 32 // ratio + 3, 68), dtype=torch.uint8, device=DEVICE)
    pool[:, 64:] = torch.randint_like(pool[:, 64:], 126, 129)
    ours.pool = SimpleNamespace(idx_pool={2: pool, 20: pool}, idx_fmt=rows_in("fp4_e8m0_b32"))
    roles = [SimpleNamespace(kv_source=at, is_candidate_source=at == 20) for at in (2, 20)]
    ours.config = SimpleNamespace(dsv41_args=SimpleNamespace(roles=roles))
    locs, columns = scattered_locs()[:sequences], 90 // ratio
    live = torch.randint(70 // ratio, columns + 1, (sequences, tokens), device=DEVICE).int()
    exact = scores_by_locs(q, weights, pool, locs, ratio, live)[..., :columns]

    def score(source, **options):
        return ours.indexer_logits(q, weights, source, locs, ratio, live, T=columns, **options)

    assert torch.equal(ours.select_topk(score(2), live, 6), best(exact, 6))
    scores = score(20)  # the layer that lists the candidates
    assert torch.equal(scores[exact.isfinite()].double(), exact[exact.isfinite()])
    assert ours.select_topk(scores, live, 6) == score(20, candidates=live[..., None]) == "theirs"
    ops = ("dsv4_indexer", "dsv4_indexer_scores")
    assert torchattn_ops.call_counts() == {(op, backend.name): 1 for op in ops}

    sys.modules["freetoken.core"].page_size = 1
    with pytest.raises(RuntimeError, match="pages of 1 tokens"):
        ours.indexer_logits(q, weights, 2, locs, 2, live)
    ours.pool.idx_fmt = rows_in("int4")
    with pytest.raises(RuntimeError, match="rows in int4"):
        score(2)


def test_other_models_keep_their_indexer_and_the_undo_restores_all(kernel_file):
    v4, v41 = (importlib.import_module(name) for name in MODULES if name.endswith("_sparse"))
    classes = (v4.Mixin, v4.DSV4SparseAttnBackend, v41.DSV41SparseAttnBackend)
    before = [dict(vars(owner)) for owner in classes]
    with install_stand_ins():
        assert [a == vars(b) for a, b in zip(before, classes, strict=True)] == [True, False, False]
    assert before == [vars(owner) for owner in classes]


@pytest.mark.parametrize(
    ("module", "old"),
    [
        (PACKED_KERNEL, "n_window"),
        ("freetoken.attention.dsv4_sparse", "start_pos"),
        ("freetoken.attention.dsv41_sparse", "scores"),
    ],
)
def test_other_parameters_raise_in_every_module(kernel_file, tmp_path, module, old):
    file = tmp_path.joinpath(*module.split(".")).with_suffix(".py")
    file.write_text(MODULES[module].replace(old, "renamed"))
    with install_stand_ins(), pytest.raises(RuntimeError, match=r"renamed.*0\.1\.2 to 0\.2\.1"):
        importlib.import_module(module)


# As FreeToken's server does, it terminates its worker, and then dies of SIGTERM itself.
SERVER = """
import multiprocessing, signal, sys, time

assert "torch" not in sys.modules and sys.customised
assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL

def worker(pipe):
    import freetoken, torch
    q, pool, slots = torch.ones(1, 1, 2, 8), torch.ones(4, 8), torch.zeros(1, 1, 2).int()
    for _ in range(3):
        out = freetoken.attend(q, pool, pool, torch.zeros(2), slots, 1, 0.2)
    pipe.send(type(out).__name__)
    time.sleep(600)

if __name__ == "__main__":
    if "install" in sys.argv:
        from torchattn_ops.integrations import install_stand_ins
        install_stand_ins()
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=worker, args=[theirs])
    process.start()
    theirs.close()
    print(ours.recv(), flush=True)
    process.terminate()
    process.join()
    if "install" not in sys.argv:
        signal.raise_signal(signal.SIGTERM)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs a pidfd")
@pytest.mark.parametrize("way", ["run", "install"])
def test_a_spawned_worker(kernel_file, tmp_path, monkeypatch, way):
    (tmp_path / "server.py").write_text(SERVER)
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.customised = True")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    command = ["-m", "torchattn_ops", "run", "--counts"] if way == "run" else []
    done = run_python(*command, tmp_path / "server.py", way, check=False)
    assert done.stdout == "Tensor\n", done.stderr
    if way == "run":
        assert done.returncode == -signal.SIGTERM
        assert "calls: sparse_dsv4 on torch: 3 (3 in a child process)" in done.stderr
