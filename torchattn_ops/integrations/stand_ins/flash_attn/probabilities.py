"""What stands in for the attention probabilities, which the ops never hold in memory."""

from __future__ import annotations

from typing import Any, NoReturn

from torchattn_ops.core.errors import ArgumentError

_MESSAGE = (
    "the flash_attn stand-in has no attention probabilities: of the three results of "
    "return_attn_probs=True, use only the output and the LSE. The probabilities are "
    "exp(logits - lse), if you need to compute them"
)


def refuse_probabilities(*args: Any, **kwargs: Any) -> NoReturn:
    raise ArgumentError(_MESSAGE)


class NoProbabilities:
    """The third result of `return_attn_probs=True`. Using it as a tensor raises an error.

    That argument is also the only way to ask for the LSE, so the call itself must succeed.
    """

    def __repr__(self) -> str:
        return "<no attention probabilities>"

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(_MESSAGE)

    @classmethod
    def __torch_function__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        refuse_probabilities()

    __getitem__ = __len__ = __abs__ = __neg__ = __array__ = refuse_probabilities
    __add__ = __sub__ = __mul__ = __truediv__ = __matmul__ = __pow__ = refuse_probabilities
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rmatmul__ = refuse_probabilities
    __lt__ = __le__ = __gt__ = __ge__ = refuse_probabilities


NO_PROBABILITIES = NoProbabilities()
