"""Inputs on which quantised attention packages go wrong, unless our adapters guard them.

Each function changes random normal [1, H, T, D] tensors in place.
"""


def plain(q, k, v):
    pass


def constant_values(q, k, v):
    v.fill_(131072)


def huge_values(q, k, v):
    v.mul_(1e5)


def tiny_values(q, k, v):
    v.mul_(1e-12)


def zero_value_channel(q, k, v):
    v[..., 3] = 0


def one_huge_value_without_weight(q, k, v):
    q.mul_(0.5).add_(0.5)
    k[:, :, 7], v[:, :, 7] = -4, 1e4


def zero_queries(q, k, v):
    q.zero_()
    v.add_(0.5)


def equal_keys(q, k, v):
    k.copy_(k[:, :, :1].clone())
    v.add_(0.5)


def shifted_keys(q, k, v):
    k.add_(10)


def huge_logits(q, k, v):
    q[..., 0] = k[..., 0] = 133120


def outlier_key_channel(q, k, v):
    q[..., 0] = 0
    k[:, :, ::2, 0], k[:, :, 1::2, 0] = 200, -200


def unbalanced_magnitudes(q, k, v):
    q.mul_(2.0**-24)
    k.mul_(2.0**24)


def keys_twice_the_queries(q, k, v):
    q.mul_(0.5**0.5)
    k.mul_(2**0.5)


CASES = [
    plain,
    constant_values,
    huge_values,
    tiny_values,
    zero_value_channel,
    one_huge_value_without_weight,
    zero_queries,
    equal_keys,
    shifted_keys,
    huge_logits,
    outlier_key_channel,
    unbalanced_magnitudes,
    keys_twice_the_queries,
]
