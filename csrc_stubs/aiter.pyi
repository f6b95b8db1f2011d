from torch import Tensor

# Early builds take only query, key and value.
def gfx1201_sage_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    softmax_scale: float | None = None,
) -> Tensor: ...
def gfx1201_sol_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    tau: float = 1.0,
    sink_tokens: int = 0,
    sink_start: int | None = None,
    softmax_scale: float | None = None,
) -> Tensor: ...
