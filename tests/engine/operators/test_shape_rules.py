"""Each shape rule against the real kernel, on seeded operands of which many are wrong."""

import random
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from differential import as_if_huge, difference
from operator_list import all_operators
from torch import nn

import dl_depth
from dl_depth.engine import operators
from dl_depth.engine.capture.skipping import prediction
from dl_depth.engine.operators import torch_private
from dl_depth.engine.operators.invocation import Invocation
from dl_depth.engine.operators.registry import ENTRIES, operator_of, short_name

pytestmark = pytest.mark.filterwarnings("ignore")
DTYPES = [torch.float32] * 12 + [torch.float64, torch.bfloat16, torch.int64, torch.complex64]


class Maker(random.Random):
    """Operands in any memory layout, with an occasional slip."""

    def start(self):
        self.dtype = self.choice(DTYPES)

    def sizes(self, count, low=1, high=5):
        return [self.randint(low, high) for _ in range(count)]

    def slip(self, number):
        return number + self.choice([-1, 1, 2]) if self.random() < 0.04 else number

    def tensor(self, *shape, dtype=None):
        shape = [max(self.slip(size), 1) for size in shape]
        shape = shape[self.random() < 0.02 :]
        dtype = dtype or (self.dtype if self.random() < 0.96 else self.choice(DTYPES))
        order = list(range(len(shape)))
        how = self.choice(["contiguous", "contiguous", "channels last", "shuffled", "sliced", "expanded"])
        if how == "channels last":
            order = [*order[:1], *order[2:], *order[1:2]]
        elif how == "shuffled":
            self.shuffle(order)
        stored = [shape[axis] + (how == "sliced") for axis in order]
        made = (torch.rand(stored) * 3).to(dtype).permute([order.index(axis) for axis in range(len(shape))])
        made = made[tuple(slice(size) for size in shape)]
        return made[:1].expand(shape) if how == "expanded" and shape else made

    def maybe(self, tensor):
        return tensor if self.random() < 0.6 else None


def convolution(make):
    axes, groups, transposed = make.randint(1, 3), make.choice([1, 1, 2]), make.random() < 0.4
    batch, before, after = make.sizes(3, high=3)
    source = make.tensor(*[batch][: make.random() < 0.85], before * groups, *make.sizes(axes, 1, 7))
    channels = (before * groups, after) if transposed else (after * groups, before)
    settings = {"stride": make.sizes(axes, 1, 2), "padding": make.sizes(axes, 0, 2), "dilation": make.sizes(axes, 1, 2)}
    if transposed:
        settings["output_padding"] = make.choice([0, 0, 1, 2])
    elif make.random() < 0.2:
        settings |= {"padding": make.choice(["same", "valid"]), "stride": make.slip(1)}
    function = getattr(F, f"conv_transpose{axes}d" if transposed else f"conv{axes}d")
    operands = (source, make.tensor(*channels, *make.sizes(axes, 1, 3)), make.maybe(make.tensor(after * groups)))
    return function, operands, settings | {"groups": groups}


def product(make):
    batch, rows, inner, columns = make.sizes(4)
    left, right, stack = make.tensor(rows, inner), make.tensor(inner, columns), make.tensor(batch, rows, inner)
    stacked, addend = (
        make.tensor(batch, inner, columns),
        make.tensor(*make.choice([[columns], [rows, 1], [rows, columns]])),
    )
    return *make.choice([
        (torch.mm, (left, right)),
        (torch.bmm, (stack, stacked)),
        (torch.addmm, (addend, left, right)),
        (torch.baddbmm, (addend, stack, stacked)),
        (torch.matmul, (make.choice([left, stack, left[0]]), make.choice([right, stacked, right[..., 0]]))),
        (F.linear, (make.choice([left, stack]), make.tensor(columns, inner), make.maybe(make.tensor(columns)))),
    ]), {}  # fmt: skip


def grouped_product(make):
    groups, rows, inner, columns = make.randint(1, 3), make.randint(3, 6), *(4 * size for size in make.sizes(2, 1, 4))
    offsets = torch.linspace(1, rows, max(make.slip(groups), 1) + 1)[1:].to(
        make.choice([torch.int32] * 9 + [torch.int64])
    )
    stack = make.tensor(*[groups][: make.random() < 0.7], inner, columns)  # without groups, as for its gradient
    return torch._grouped_mm, (make.tensor(rows, inner), stack, offsets), {}


def attention(make):
    batch, heads, queries, keys, width = make.sizes(5, high=4)
    shared = make.choice([heads, heads, 1])
    key, value = make.tensor(batch, shared, keys, width), make.tensor(batch, shared, keys, make.choice([width, 3]))
    value = value if value.shape[:-1] == key.shape[:-1] else key  # the CPU kernel would read past the shorter
    mask = make.maybe(make.tensor(queries, keys, dtype=make.choice([torch.bool, make.dtype])))
    return F.scaled_dot_product_attention, (make.tensor(batch, heads, queries, width), key, value, mask), {}


def recurrence(make):
    width, hidden, layers, batch, steps = *make.sizes(2, 2, 4), make.randint(1, 2), *make.sizes(2)
    kind, both, batch_first = make.choice([nn.LSTM, nn.GRU, nn.RNN]), make.random() < 0.3, make.random() < 0.5
    layer = kind(width, hidden, layers, bidirectional=both, batch_first=batch_first)
    state = make.tensor(layers * (1 + both), batch, hidden, dtype=torch.float32)
    lengths = make.maybe(sorted(make.sizes(batch, 1, steps), reverse=True))

    def run(source, state):
        if lengths and source.dim() == 3 and source.shape[batch_first] >= lengths[0]:
            source = nn.utils.rnn.pack_padded_sequence(source, lengths[: source.shape[not batch_first]], batch_first)
            if source.data.shape[-1] != width or state.shape != (layers * (1 + both), len(lengths), hidden):
                raise ValueError("torch does not check these, and its kernel would read past them")
        return layer(source, (state, state) if kind is nn.LSTM else state)

    return run, (make.tensor(*((batch, steps) if batch_first else (steps, batch)), width), state), {}


def elementwise(make):
    shape = make.sizes(make.randint(0, 4), high=4)
    first = make.tensor(*shape)
    second = make.tensor(*[make.choice([size, size, 1]) for size in shape[make.randint(0, 1) :]])
    return *make.choice([
        (torch.add, (first, second)),
        (torch.div, (second, first + 1)),
        (torch.Tensor.mul_, (first, second)),
        (torch.Tensor.add_, (second, first)),
        (torch.Tensor.copy_, (first, second)),
        (torch.where, (second.real > 1, first, 2.0)),
        (torch.gt, (first, second)),
        (torch.Tensor.masked_fill, (first, second.real > 1, -1)),
        (torch.softmax, (first, make.randint(-2, 3))),
        (make.choice([F.gelu, F.relu, torch.exp, torch.Tensor.half, torch.clone, torch.zeros_like]), (first,)),
        (make.choice([torch.Tensor.normal_, torch.Tensor.zero_, torch.randn_like, torch.Tensor.contiguous]), (first,)),
        (lambda x: x.to(memory_format=torch.channels_last), (first,)),
        (lambda x: x.new_full([make_size - 1 for make_size in shape], 2), (first,)),
        (lambda x: x.new_empty_strided(x.shape, x.stride()).new_ones(shape), (first,)),
        (lambda: torch.randn([size - 2 for size in shape], dtype=make.dtype), ()),
    ]), {}  # fmt: skip


def concatenation(make):
    shape = make.sizes(make.choice([1, 2, 3, 4, 4, 4, 5]), high=4)
    axis = make.randrange(len(shape))
    parts = [make.tensor(*shape[:axis], size, *shape[axis + 1 :]) for size in make.sizes(make.randint(1, 3), high=3)]
    return (lambda *parts: torch.cat(parts, axis - len(shape) * (len(parts) % 2))), parts, {}


def norm(make):
    shape = make.sizes(make.randint(2, 5), high=4)
    source, (scale, mean) = make.tensor(*shape), (make.tensor(shape[1]).contiguous() for _ in range(2))
    last = shape[-make.randint(1, 2) :]
    return *make.choice([
        (F.batch_norm, (source, mean, mean + 1, make.maybe(scale), None, make.random() < 0.3)),
        (F.instance_norm, (source, None, None, make.maybe(scale))),
        (F.group_norm, (source, make.choice([1, 2]), make.maybe(scale))),
        (make.choice([F.layer_norm, F.rms_norm]), (source, last, make.maybe(make.tensor(*last)))),
    ]), {}  # fmt: skip


def window(make):
    axes = make.randint(1, 3)
    source = make.tensor(*make.sizes(make.choice([1, 2, 2, 2]), high=4), *make.sizes(axes, 1, 6))
    size, mode = make.sizes(axes, 1, 4), ["linear", "bilinear", "trilinear"][axes - 1]
    return *make.choice([
        (getattr(F, f"{make.choice(['max', 'avg'])}_pool{axes}d"), (source, size, 2, make.randint(0, 1))),
        (getattr(F, f"adaptive_{make.choice(['max', 'avg'])}_pool{axes}d"), (source, size)),
        (F.interpolate, (source, size, None, make.choice(["nearest", mode]))),
    ]), {}  # fmt: skip


MAKERS = [convolution, product, attention, recurrence, elementwise, concatenation, norm, window]
MAKERS += [grouped_product] if hasattr(F, "grouped_mm") else []


@pytest.mark.parametrize("operands", MAKERS)
def test_a_rule_agrees_with_the_kernel(operands, skipping):
    found, rejected = [], 0
    for seed in range(300):
        make = Maker(seed)
        make.start()
        torch.manual_seed(seed)
        function, args, kwargs = operands(make)
        if text := difference(function, args, kwargs, values=operands is not grouped_product):  # it may skip rows
            shapes = [(tuple(arg.shape), arg.stride(), arg.dtype) if torch.is_tensor(arg) else arg for arg in args]
            found.append(f"seed {seed}, {function.__name__}{shapes} {kwargs}: {text}")
        rejected += _is_rejected(function, args, kwargs)
    assert not found, "\n".join(found)
    assert 15 < rejected < 270


def _is_rejected(function, args, kwargs):
    try:
        function(*args, **kwargs)
    except Exception:
        return True
    return False


def test_a_meta_kernel_is_not_believed_when_it_rejects():
    """Its grouped product takes only bfloat16, and the CPU's takes float32 too."""
    if not hasattr(F, "grouped_mm"):
        pytest.skip("older torch has no grouped product on the CPU")
    with as_if_huge():
        assert difference(torch._grouped_mm, (torch.rand(2, 4, 8), torch.rand(2, 8, 4))) is None


def test_costly_operators_never_run(monkeypatch):
    asked = []
    monkeypatch.setattr(Invocation, "run", lambda call, run=Invocation.run: asked.append(call) or run(call))
    assert dl_depth.profile("vgg16").macs.total == 15_470_264_320
    assert [call.name for call in asked if call.operator.entry.works and not prediction.is_small_product(call)] == []


@pytest.mark.skipif(torch.__version__ < "2.14", reason="the registry names operators that older torch lacks")
def test_the_registry_names_only_operators_and_arguments_that_exist():
    import torchvision  # noqa: F401

    signatures = list(map(torch_private.signature, all_operators()))
    known = {short_name(signature.name) for signature in signatures}
    known |= {short_name(schema.name) for schema in torch._C._jit_get_all_schemas()}
    assert {name for name in ENTRIES.keys() - known if not name.startswith(("higher_order", "transformers"))} == set()
    text = "".join(file.read_text() for file in Path(operators.__file__).parent.glob("*.py"))
    asked = set(re.findall(r'call(?:\[|\.get\()"(\w+)"', text))
    assert asked - {argument for signature in signatures for argument in signature.arguments} == set()


def test_a_mistyped_argument_raises():
    call = Invocation(operator_of(torch.ops.aten.conv2d.default), (torch.ones(1), torch.ones(1)), {})
    assert call["groups"] == 1
    with pytest.raises(KeyError):
        call["gruops"]
