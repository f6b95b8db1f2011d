"""The stand-ins for fastvideo_kernel, vsa, spas_sage_attn and block_sparse_attn."""

import functools
import importlib
import itertools

import pytest
import torch
from support import DEVICE, assert_close, bounds, qkv, randn
from support.gradients import LIMITS
from support.hosts import ops_run

from torchattn_ops import ArgumentError, reference
from torchattn_ops.integrations import install_stand_ins

PACKAGES = ["fastvideo_kernel", "vsa", "spas_sage_attn", "block_sparse_attn"]
VSA_COUNTS = {"sage": 1, "block_sparse": 1}


@pytest.fixture(scope="module", autouse=True)
def installed():
    with install_stand_ins(also=PACKAGES):
        yield


def imported(path):
    module, _, name = path.rpartition(".")
    return getattr(importlib.import_module(module), name)


def random_map(*shape):
    return (torch.rand(shape) < 0.5).to(DEVICE)


def by_token(block_map, block_size, queries, keys):
    rows = block_map.bool().repeat_interleave(block_size[0], -2)[..., :queries, :]
    return rows.repeat_interleave(block_size[1], -1)[..., :keys]


def attention(q, k, v, visible, scale=None):
    """Over [..., H, T, D], in float64. A row that sees no key is zero."""
    k, v = (x.double().repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    logits = q.double() @ k.mT * (scale or q.shape[-1] ** -0.5)
    return (logits.masked_fill(~visible, -1e300).softmax(-1) * visible) @ v


def assert_same_with_gradients(ours, exact, tensors, counts):
    """Compare the results and the gradients, and check which ops ran forward and backward."""
    leaves, doubles = ([x.to(t or x.dtype).detach().requires_grad_() for x in tensors]
                       for t in (None, torch.float64))  # fmt: skip
    out, expected = ours(*leaves), exact(*doubles)
    assert out.dtype == tensors[0].dtype and out.is_contiguous()
    assert_close(out, expected)
    grad = torch.randn_like(out)
    for actual, wanted in zip(
        torch.autograd.grad(out, leaves, grad),
        torch.autograd.grad(expected, doubles, grad.double()),
        strict=True,
    ):
        assert reference.relative_error(actual, wanted) <= LIMITS[out.dtype][0]
        assert reference.row_error(actual, wanted) <= LIMITS[out.dtype][1]
    assert ops_run() == {**counts, **{f"{op}_backward": n for op, n in counts.items()}}


def live_tokens(sizes, cube):
    return (torch.arange(cube, device=DEVICE) < sizes[:, None]).flatten()


def in_cubes(sizes, cube, dtype=torch.float32):
    """[2, 2, T, 32], padded with zeros. Each cube has an offset, so that the means matter."""
    offsets = randn(2, 2, len(sizes), 32, dtype=dtype).repeat_interleave(cube, 2)
    return (torch.randn_like(offsets) + offsets) * live_tokens(sizes, cube)[:, None]


def exact_vsa(q, k, v, gate=1, *, k_sizes, q_sizes, topk, cube):
    q_means, k_means, v_means = (
        x.unflatten(2, (-1, cube)).sum(3) / sizes[:, None]
        for x, sizes in ((q, q_sizes), (k, k_sizes), (v, k_sizes))
    )
    scores = q_means @ k_means.mT / 32**0.5
    chosen = (scores[..., None, :] > scores[..., None]).sum(4) < topk
    visible = by_token(chosen, (cube, cube), None, None) & live_tokens(k_sizes, cube)
    coarse = (scores.softmax(3) @ v_means).repeat_interleave(cube, 2)
    return attention(q, k, v, visible) + gate * coarse


def tokens_first(function, count):
    """Call a function of `count` tensors [B, T, H, D] with ones that are [B, H, T, D]."""

    def call(*args):
        out = function(*(x.transpose(1, 2).contiguous() for x in args[:count]), *args[count:])
        assert out.is_contiguous()
        return out.transpose(1, 2).contiguous()

    return call


@pytest.mark.parametrize(
    ("name", "sides", "cube", "topk", "gated"),
    [
        ("video_sparse_attn", (4, 4, 4), 64, 2, True),
        ("video_sparse_attn", 4, 64, 9, False),
        ("video_sparse_attn", (2, 8, 8), 128, 1, True),
        ("video_sparse_attn_bshd", (4, 8, 8), 256, 2, True),
    ],
)
def test_vsa_has_the_values_and_gradients_of_its_definition(name, sides, cube, topk, gated):
    k_sizes, q_sizes = bounds(cube, 5, cube - 20), bounds(17, cube, dtype=torch.int64)
    tensors = [in_cubes(sizes, cube) for sizes in (q_sizes, k_sizes, k_sizes, q_sizes)]

    def ours(q, k, v, gate=None):
        return imported(f"fastvideo_kernel.{name}")(
            q, k, v, k_sizes, q_sizes, topk, block_size=sides, compress_attn_weight=gate
        )

    exact = functools.partial(exact_vsa, k_sizes=k_sizes, q_sizes=q_sizes, topk=topk, cube=cube)
    call = tokens_first(ours, 4) if name.endswith("bshd") else ours
    assert_same_with_gradients(call, exact, tensors[: 3 + gated], VSA_COUNTS)


def test_the_earlier_vsa_takes_one_list_of_sizes():
    sizes = bounds(64, 30, 7)
    q, k, v, gate = (in_cubes(sizes, 64) for _ in range(4))
    out = imported("vsa.video_sparse_attn")(q, k, v, sizes, 1, (4, 4, 4), gate)
    assert_close(out, exact_vsa(q, k, v, gate, k_sizes=sizes, q_sizes=sizes, topk=1, cube=64))
    assert ops_run() == VSA_COUNTS


def test_vsa_gives_scores_that_tie_in_bf16_to_the_earlier_cube():
    q, k, v = (
        torch.zeros(1, 1, 64 * n, 16, dtype=torch.bfloat16, device=DEVICE) for n in (1, 40, 40)
    )
    q[..., :2], k[..., 0], k[:, :, 64:, 1], v[:, :, :64] = 1, 1, 2**-10, 1
    sizes, gate = bounds(*[64] * 40), q.new_zeros(())
    out = imported("fastvideo_kernel.video_sparse_attn")(q, k, v, sizes, sizes[:1], 1, 4, gate)
    assert_close(out, torch.ones_like(q))
    assert ops_run() == VSA_COUNTS


@pytest.mark.parametrize(
    ("path", "cube"),
    [
        ("fastvideo_kernel.block_sparse_attn", 64),
        ("fastvideo_kernel.block_sparse_attn_from_indices", 64),
        ("fastvideo_kernel.block_sparse_attn.block_sparse_attn", 64),
        ("fastvideo_kernel.block_sparse_attn_256.block_sparse_attn_128", 128),
        ("fastvideo_kernel.block_sparse_attn_256.block_sparse_attn_128_bshd", 128),
        ("fastvideo_kernel.block_sparse_attn_256.block_sparse_attn_256", 256),
        ("fastvideo_kernel.block_sparse_attn_256.block_sparse_attn_256_bshd", 256),
        ("vsa.block_sparse_attn", 64),
    ],
)
def test_a_map_of_cubes_hides_padded_keys_and_not_padded_queries(path, cube):
    sizes, block_map = bounds(cube - 1, 3, cube), random_map(1, 2, 2, 3).int()
    block_map[0, 0, 0] = 0
    tensors = [randn(1, 2, n * cube, 32, dtype=torch.float32) for n in (2, 3, 3)]
    pattern = [block_map[0]]
    if path.endswith("indices"):
        pattern = imported("fastvideo_kernel.triton_kernels.index.map_to_index")(block_map)

    def ours(*tensors):
        out, second = imported(path)(*tensors, *pattern, sizes)
        assert second is None
        return out

    visible = by_token(block_map, (cube, cube), None, None) & live_tokens(sizes, cube)
    call = tokens_first(ours, 3) if path.endswith("bshd") else ours
    exact = functools.partial(attention, visible=visible)
    assert_same_with_gradients(call, exact, tensors, {"block_sparse": 1})


def test_fastvideo_may_reuse_its_buffer_before_the_backward():
    attend = imported("fastvideo_kernel.block_sparse_attn_256.block_sparse_attn_256_bshd")
    x, grads = randn(3, 256, 2, 32, dtype=torch.float32).requires_grad_(), []
    for reuses in (False, True):
        buffer = x.clone()
        out, _ = attend(*buffer.chunk(3), bounds(1, 1).view(1, 2, 1, 1), bounds(200))
        if reuses:
            buffer[:] = 0
        grads += torch.autograd.grad(out.square().sum(), x)
    assert torch.equal(*grads) and ops_run() == {"block_sparse": 2, "block_sparse_backward": 2}


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"block_size": 64}, "block_size"),
        ({"topk": -1}, "topk"),
        ({"variable_block_sizes": bounds(64)}, "^variable_block_sizes"),
        ({"q_variable_block_sizes": bounds(64)}, "q_variable_block_sizes"),
        ({"q": randn(1, 4, 128, 32)}, "heads"),
    ],
)
def test_vsa_names_a_wrong_argument(changes, named):
    arguments = dict(zip("qkv", qkv(1, 2, 128, 32), strict=True), topk=1, block_size=(4, 4, 4))
    arguments.update(variable_block_sizes=bounds(64, 9), q_variable_block_sizes=bounds(64, 9))
    with pytest.raises(ArgumentError, match=named):
        imported("fastvideo_kernel.video_sparse_attn")(**{**arguments, **changes})
    assert not ops_run()


def test_a_map_with_too_few_cubes_of_keys_is_refused():
    with pytest.raises(ArgumentError, match=r"block_map must .* 2 key blocks"):
        imported("vsa.block_sparse_attn")(*qkv(1, 1, 128, 32), random_map(1, 1, 2, 1), bounds(9, 9))


@pytest.mark.parametrize("block_size", [(128, 64), (64, 128)])
@pytest.mark.parametrize(("layout", "dtype"), [("HND", torch.bfloat16), ("NHD", torch.float32)])
def test_sparge_takes_the_mask_of_either_kind_of_gpu(block_size, layout, dtype):
    q, k, v = (randn(2, heads, n, 64, dtype=dtype) for heads, n in ((2, 200), (1, 330), (1, 330)))
    mask = random_map(2, 2, -(-200 // block_size[0]), -(-330 // block_size[1])).to(torch.int8)
    swap = (lambda x: x.transpose(1, 2)) if layout == "NHD" else (lambda x: x)
    out, sparsity = imported("spas_sage_attn.core.block_sparse_sage2_attn_cuda")(
        *(swap(x).contiguous() for x in (q, k, v)),
        mask, 0.0, 0.2, True, 20, True, layout, torch.float32, True,
    )  # fmt: skip
    assert out.dtype == (torch.float16 if dtype == torch.float32 else dtype)
    assert swap(out).is_contiguous() and ops_run() == {"block_sparse": 1}
    assert_close(swap(out), attention(q, k, v, by_token(mask, block_size, 200, 330), 0.2))
    as_if_causal = mask[..., 0].numel() * ((mask.shape[3] + 2) // 2)
    assert sparsity == pytest.approx(1 - mask.sum().item() / as_if_causal, abs=1e-6)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"mask_id": None}, "mask_id"),
        ({"mask_id": random_map(1, 2, 2, 2)}, "mask_id"),  # 128 x 128, or half of 128 x 64
        ({"pvthreshd": 19.5}, "pvthreshd"),
        ({"pvthreshd": torch.tensor([50.0, 5.0])}, "pvthreshd"),
    ],
)
def test_sparge_refuses_what_would_change_its_result(changes, named):
    with pytest.raises(ArgumentError, match=named):
        imported("spas_sage_attn.block_sparse_sage2_attn_cuda")(
            *qkv(1, 2, 256, 64), **{"mask_id": random_map(1, 2, 2, 4), **changes}
        )


@pytest.mark.parametrize(
    "path",
    [
        "spas_sage_attn.spas_sage_attn_meansim_cuda",
        "spas_sage_attn.core.spas_sage2_attn_meansim_topk_cuda",
        "spas_sage_attn.utils.get_block_map_meansim_fuse_quant",
        "spas_sage_attn.autotune.SparseAttentionMeansim",
        "fastvideo_kernel.sliding_tile_attention",
        "fastvideo_kernel.moba_attn_varlen",
        "block_sparse_attn.token_streaming_attn_func",
    ],
)
def test_a_method_that_we_lack_imports_and_raises_when_called(path):
    function = imported(path)
    with pytest.raises(NotImplementedError, match=path.rpartition(".")[2]):
        function(*qkv(1, 1, 128, 64))


def packed_call(queries, keys, kinds, masks, spare=0, **options):
    """Return `block_sparse_attn_func` as a function of q, k and v; its definition; and tensors."""
    ends = [[0, *itertools.accumulate(lengths)] for lengths in (queries, keys)]
    longest, streaming = (max(queries) + spare, max(keys) + spare), bounds(*[1, 1] * len(kinds))
    block_map = random_map(len(keys), masks, *(-(-n // 128) for n in longest)) if masks else None
    arguments = {
        "cu_seqlens_q": bounds(*ends[0]), "cu_seqlens_k": bounds(*ends[1]),
        "head_mask_type": bounds(*kinds), "streaming_info": streaming, "base_blockmask": block_map,
        "max_seqlen_q_": longest[0], "max_seqlen_k_": longest[1], "p_dropout": 0.0,
        "softmax_scale": 0.3, **options,
    }  # fmt: skip

    def visible(sequence, head):
        seen = torch.ones(queries[sequence], keys[sequence], dtype=torch.bool, device=DEVICE)
        if kinds[head] > 0:
            number = kinds[:head].count(1) if kinds[head] == 1 else kinds[head] - 1
            return by_token(block_map[sequence, number], (128, 128), *seen.shape)
        if kinds[head] < 0:
            seen[:, 128 : (keys[sequence] - 1) // 128 * 128] = False
        return seen.tril(keys[sequence] - queries[sequence]) if options.get("is_causal") else seen

    def exact(q, k, v):
        out = torch.zeros_like(q)
        for i in range(len(keys)):
            rows, columns = (slice(*end[i : i + 2]) for end in ends)
            tensors = (x.transpose(0, 1) for x in (q[rows], k[columns], v[columns]))
            seen = torch.stack([visible(i, head) for head in range(len(kinds))])
            out[rows] = attention(*tensors, seen, 0.3).transpose(0, 1)
        return out

    shapes = (ends[0][-1], len(kinds)), (ends[1][-1] + spare, 2), (ends[1][-1] + spare, 2)
    ours = functools.partial(imported("block_sparse_attn.block_sparse_attn_func"), **arguments)
    return ours, exact, [randn(*shape, 32, dtype=torch.float32) for shape in shapes]


@pytest.mark.parametrize(
    ("queries", "keys", "kinds", "masks", "spare"),
    [
        ([256], [384], [1, 1], 2, 0),  # FlashVSR's
        ([200], [300], [1, 1], 2, 50),  # keys past the last bound
        ([130, 0, 260], [270, 40, 129], [1, 1, 1, 1], 4, 0),
        ([130, 20], [390, 270], [1, 0, -1, 1, 2, 0], 2, 7),
    ],
)
def test_packed_sequences_attend_by_each_heads_kind(queries, keys, kinds, masks, spare):
    call = packed_call(queries, keys, kinds, masks, spare)
    assert_same_with_gradients(*call, {"block_sparse": 1})


def test_packed_rows_outside_every_sequence_are_zero_and_reach_no_other():
    ours, exact, tensors = packed_call([130, 20], [140, 30], [1, 1], 2)
    longer = [torch.cat([x, torch.full_like(x[:9], torch.nan)]) for x in tensors]
    out = ours(*longer)
    assert_close(out[:-9], exact(*tensors))
    assert not out[-9:].any() and ops_run() == {"block_sparse": 1}


def test_dense_heads_may_be_causal():
    call = packed_call([30, 70], [90, 70], [0, 0], 0, is_causal=True)
    assert_same_with_gradients(*call, {"sage_varlen": 1})


def test_block_streaming_attn_func_is_causal_unless_told_otherwise():
    ours, exact, tensors = packed_call([100], [400], [-1, 0], 0)
    arguments = {name: x for name, x in ours.keywords.items() if name != "base_blockmask"}
    attend = functools.partial(imported("block_sparse_attn.block_streaming_attn_func"), **arguments)
    with pytest.raises(ArgumentError, match="is_causal"):
        attend(*tensors)
    assert_close(attend(*tensors, is_causal=False), exact(*tensors))
    assert ops_run() == {"block_sparse": 1}


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"is_causal": True}, "is_causal"),
        ({"exact_streaming": True}, "exact_streaming"),
        ({"p_dropout": 0.1}, "p_dropout"),
        ({"return_attn_probs": True}, "return_attn_probs"),
        ({"base_blockmask": None}, "base_blockmask must have one mask"),
        ({"base_blockmask": random_map(1, 2, 2, 4)}, r"base_blockmask must be \[1, masks, 1, 2\]"),
        ({"cu_seqlens_k": bounds(0, 100, 256)}, "cu_seqlens_k"),
        ({"head_mask_type": bounds(1)}, "head_mask_type"),
        (
            {"head_mask_type": bounds(0, -1), "base_blockmask": None, "streaming_info": None},
            "needs streaming_info",
        ),
    ],
)
def test_block_sparse_attn_func_names_what_it_cannot_honour(changes, named):
    ours, _, tensors = packed_call([128], [256], [1, 1], 2)
    with pytest.raises(ArgumentError, match=named):
        ours(*tensors, **changes)
    assert not ops_run()


def common_call(package):
    """A function of q, k and v, and tensors for it."""
    if package == "block_sparse_attn":
        return packed_call([130, 20], [140, 30], [1, 1], 2)[::2]
    if package == "spas_sage_attn":
        function = imported("spas_sage_attn.block_sparse_sage2_attn_cuda")
        return functools.partial(function, mask_id=random_map(1, 2, 1, 2)), qkv(1, 2, 128, 32)
    function, sizes = imported("vsa.video_sparse_attn"), bounds(64, 9)
    options = {"variable_block_sizes": sizes, "topk": 1, "block_size": (4, 4, 4)}
    return functools.partial(function, **options), [in_cubes(sizes, 64) for _ in range(3)]


@pytest.mark.parametrize("package", PACKAGES[1:])
def test_the_common_calls_compile_to_one_graph_that_reads_no_value(package):
    function, tensors = common_call(package)
    graphs = []

    def backend(graph, _):
        graphs.append(graph.code)
        return graph

    torch.compiler.reset()
    out = torch.compile(lambda *x: function(*x), fullgraph=True, backend=backend)(*tensors)
    assert ops_run()["block_sparse"] == 1 and torch.equal(out, function(*tensors))
    [code] = graphs
    assert ".item(" not in code


@pytest.mark.parametrize("package", PACKAGES[1:])
def test_quantise_reaches_the_sparse_op(package, monkeypatch):
    function, tensors = common_call(package)
    exact = function(*tensors)
    gain = "torchattn_ops.integrations.stand_ins.precision.expected_gain"
    monkeypatch.setattr(gain, lambda *_: ("int8", None))
    with install_stand_ins(also=[package], quantise=True), torch.inference_mode():
        out = function(*tensors)
    assert not torch.equal(out, exact) and ops_run()["block_sparse"] == 2
    assert_close(out, exact, "int8")


def test_autocast_leaves_a_16_bit_call_its_dtype(monkeypatch):
    monkeypatch.setenv("TORCHATTN_OPS_BACKEND", "torch")
    q, one, ends = randn(1, 1, 64, 16, dtype=torch.float16), bounds(1), bounds(0, 64)
    mask, packed = one.view(1, 1, 1, 1), (*[q[0, 0, :, None]] * 3, ends, ends)
    for path, args in (
        ("spas_sage_attn.block_sparse_sage2_attn_cuda", (q, q, q, mask)),
        ("vsa.video_sparse_attn", (q, q, q, bounds(64), 1, 4)),
        ("block_sparse_attn.block_sparse_attn_func", (*packed, one, None, mask, 64, 64, 0.0)),
        ("block_sparse_attn.block_sparse_attn_func", (*packed, one * 0, None, None, 64, 64, 0.0)),
    ):
        expected = imported(path)(*args)
        with torch.autocast(DEVICE.type, torch.bfloat16):
            torch.testing.assert_close(imported(path)(*args), expected, atol=0, rtol=0)
    assert ops_run() == {"block_sparse": 6, "sage": 2, "sage_varlen": 2}
