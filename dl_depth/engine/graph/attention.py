"""A call of `scaled_dot_product_attention`, with all that CUDA looks at when it chooses a kernel for it."""

from typing import NamedTuple

from dl_depth.engine.graph.shapes import Shape

USUAL_BACKENDS = ("flash", "mem_efficient", "math", "cudnn")  # in the order in which torch tries them


class AttentionCall(NamedTuple):
    """The operands and flags of one call, without the tensors themselves."""

    dtype: str
    query: Shape
    key: Shape
    value: Shape
    mask: Shape | None = None
    is_causal: bool = False
    dropout: float = 0
    enable_gqa: bool = False
    has_dense_rows: bool = True  # the last stride of each operand is 1, and of the mask too
    is_aligned: bool = True  # query, key and value start at a multiple of 16 bytes
    needs_gradient: bool = False  # of query, key or value
    mask_needs_gradient: bool = False
    backends: tuple[str, ...] = USUAL_BACKENDS  # those that the model allows, in its order of priority
