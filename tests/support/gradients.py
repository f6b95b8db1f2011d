"""Differentiate an op on one backend, and compare its gradients with float64."""

import torch

import torchattn_ops
from torchattn_ops import reference

# The limits for a whole tensor's error and for the worst row's. On random normal inputs torch's
# fused kernels reach about half of each; tests/gpu compares with them directly.
LIMITS = {
    torch.bfloat16: (0.006, 0.03),
    torch.float16: (0.0008, 0.004),
    torch.float32: (2e-5, 2e-4),
}


def _leaves(args, convert):
    """Copy the arguments that have a gradient: q, k, v and `attn_sink`."""
    args = list(args)
    for at, arg in enumerate(args):
        if at < 3 or (at in (4, 7) and arg is not None and arg.is_floating_point()):
            args[at] = convert(arg.detach()).requires_grad_()
    return args, [arg for arg in args if getattr(arg, "requires_grad", False)]


def gradients(function, args, options, grads=None, convert=lambda x: x):
    """Return the gradients of `function`, and those of its results: random ones by default."""
    args, leaves = _leaves(args, convert)
    results = function(*args, **options)
    results = results if isinstance(results, tuple) else (results,)
    grads = grads or [torch.randn(x.shape).to(x) for x in results]
    given = [grad.to(x.dtype) for grad, x in zip(grads, results, strict=True)]
    return torch.autograd.grad(results, leaves, given), grads


def on_backend(backend, op, args, options, grads=None):
    """`gradients` of an op. It asserts that the backend ran the backward, and nothing else did."""
    before = torchattn_ops.call_counts()
    result = gradients(lambda *a, **kw: backend(op, *a, **kw), args, options, grads)
    ran = torchattn_ops.call_counts() - before
    assert ran == {(op, backend.name): 1, (f"{op}_backward", backend.name): 1}
    return result


def exact(op, args, options, grads):
    options = {name: x for name, x in options.items() if name not in ("precision", "smooth_k")}
    return gradients(getattr(reference, op), args, options, grads, torch.Tensor.double)[0]


def assert_gradients_close(actual, expected):
    whole, by_row = LIMITS[actual[0].dtype]
    for name, ours, theirs in zip(("q", "k", "v", "attn_sink"), actual, expected, strict=False):
        assert ours.shape == theirs.shape
        # The sink's is a sum of terms that cancel, each with the output's rounding.
        limit = by_row if name == "attn_sink" else whole
        assert reference.relative_error(ours, theirs) <= limit, name
        assert reference.row_error(ours, theirs) <= by_row, name


def check(backend, op, *args, precision="full", **options):
    """Compare an op's gradients with those of its definition, and return them."""
    actual, grads = on_backend(backend, op, args, {"precision": precision, **options})
    assert [x.dtype for x in actual[:3]] == [args[0].dtype] * 3
    assert_gradients_close(actual, exact(op, args, options, grads))
    return actual
