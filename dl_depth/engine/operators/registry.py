"""The table of operators.

Names are torch's, without `aten::`, the overload or the underscore of an in-place form. An operator that torch tags
as a view, pointwise or a reduction needs no entry. A composite one needs an entry only to be kept whole.
"""

import functools
import re
from collections.abc import Callable
from typing import Any

import torch

from dl_depth.engine.graph.trace import Kind
from dl_depth.engine.operators import torch_private
from dl_depth.engine.operators.half_precision import ON_CUDA_IN_16_BITS, with_float32_fallback
from dl_depth.engine.operators.invocation import MAKERS, Entry, Invocation, Operator, Role, Work, tensors_in

ENTRIES: dict[str, Entry] = {}
BY_TAG: dict[str, Entry] = {}

_SELECTORS = {
    "index", "indices", "mask", "condition", "rois", "lengths", "offsets", "batch_sizes", "repeats",
    "compressed_indices", "plain_indices",
}  # fmt: skip
# Operators that only mark time or order.
_MARKERS = ("profiler::", "streams::", "prim::")
# Derivatives of operators without MACs, which a forward pass runs when it calls autograd itself.
_FREE_DERIVATIVE = re.compile(
    r"(?!.*(conv|(?<!bi)(?<!tri)linear_|matmul|attention|rnn|lstm|gru|_mm|dist))\w*_backward\w*"
)


def register(names: str, like: Entry | Kind, role: Role | None = None, **fields: Any) -> None:
    entry = like if isinstance(like, Entry) else Entry(like)
    for name in names.split():
        if name in ENTRIES:
            raise ValueError(f"{name} has two entries")
        ENTRIES[name] = entry._replace(role=role or entry.role, **fields)


def short_name(qualified: str) -> str:
    """
    >>> short_name("aten::add_"), short_name("mylib.scan")
    ('add', 'mylib::scan')
    """
    name = qualified if "::" in qualified else qualified.replace(".", "::", 1)
    name = name.partition(".")[0].removeprefix("aten::")
    return name if name.endswith("__") else name.removesuffix("_")


def _entry_by_tags(name: str, signature: torch_private.Signature) -> Entry:
    if signature.is_composite:
        return Entry()
    if signature.is_view or not signature.tags.isdisjoint(("inplace_view", "view_copy")):
        return Entry(Kind.VIEW)
    if name.startswith(_MARKERS):
        return Entry(Kind.OTHER, Role.DESCRIBES)
    for tag, entry in BY_TAG.items():
        if tag in signature.tags:
            return entry
    is_free = name.startswith(("special_", "prims::")) or _FREE_DERIVATIVE.fullmatch(name)
    return Entry(Kind.OTHER) if is_free else Entry()


# What `register_rule` has added: each changes the entry that an operator would otherwise have.
OVERRIDES: dict[str, Callable[[Entry], Entry]] = {}


@functools.cache
def operator_of(func: Any) -> Operator:
    signature = torch_private.signature(func)
    name = short_name(signature.name)
    entry = ENTRIES.get(name) or _entry_by_tags(name, signature)
    entry = OVERRIDES[name](entry) if name in OVERRIDES else entry
    is_view = (signature.is_view or "inplace_view" in signature.tags) and not signature.is_composite
    may_lack_kernel = ON_CUDA_IN_16_BITS.fullmatch(name) and not signature.written
    return Operator(
        func=func,
        kernel=with_float32_fallback(signature.kernel) if may_lack_kernel else signature.kernel,
        name=name,
        called_as=f"{name}.{signature.overload}",
        signature=signature,
        positions={argument: index for index, argument in enumerate(signature.arguments)},
        entry=entry,
        is_whole=bool(entry.kind or entry.works) or not signature.is_composite,
        touches_elements=not is_view and entry.role is not Role.DESCRIBES,
        selectors=tuple(argument for argument in signature.tensors if argument in _SELECTORS),
    )


def works_of(call: Invocation) -> list[Work]:
    """The graph's nodes for a call that has run."""
    works = call.operator.entry.works
    return works(call) if works else [free_work(call)]


def free_work(call: Invocation) -> Work:
    """The node for an operator without MACs, or for an unknown one."""
    operator, entry = call.operator, call.operator.entry
    kind = entry.kind
    if kind is None:
        return Work(Kind.UNKNOWN, call.tensors)
    if entry.role in MAKERS:
        return Work(kind, ())
    settings = entry.settings(call) if entry.settings and call.tensors and call.outputs else None
    written = operator.signature.written
    if not operator.selectors and not written:
        return Work(kind, call.tensors, (), (), 0, settings)
    unread = {name for name in written if name != "self" or entry.role is Role.OVERWRITES}
    inputs: list[Any] = []
    for name in operator.signature.arguments:
        if name not in unread and name not in operator.selectors:
            argument = call[name]
            is_packed_table = kind is Kind.GATHER and isinstance(argument, torch.ScriptObject)
            inputs += [argument] if is_packed_table else tensors_in([argument])
    return Work(kind, inputs, call.selectors, settings=settings)
