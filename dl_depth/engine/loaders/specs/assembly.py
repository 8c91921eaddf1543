"""Builds a spec's blocks in order, following the shape that flows through them."""

from collections import OrderedDict

from torch import nn

from dl_depth.engine.graph.settings import window_count
from dl_depth.engine.graph.shapes import parse_shape
from dl_depth.engine.loaders.specs import blocks
from dl_depth.engine.loaders.specs.blocks import Style, chain
from dl_depth.engine.loaders.specs.spec import Block, Spec
from dl_depth.support.errors import DlDepthError

# The forms that data takes between blocks, as errors name them.
MAP = "a feature map"
TOKENS = "tokens"
VECTOR = "a vector"
# The forms that each kind of block accepts. Any other kind needs a feature map.
_READS = {
    "transformer": (TOKENS,),
    "class_token": (TOKENS,),
    "global_pool": (MAP, TOKENS),
    **dict.fromkeys(("norm", "dropout", "linear", "classifier"), (MAP, TOKENS, VECTOR)),
}


def assemble(spec: Spec, name: str) -> nn.Sequential:
    """Builds the model that a spec describes. `name` is for errors."""
    builder = _Builder(spec)
    sections = {"stem": spec.stem, **{f"stage{n}": stage for n, stage in enumerate(spec.stages, 1)}, "head": spec.head}
    model = nn.Sequential()
    for title, section in sections.items():
        built: list[nn.Module] = []
        for position, block in enumerate(section, 1):
            try:
                built += builder.build(block)
            except ValueError as error:
                raise DlDepthError(f"{name}: block {position} of {title} ({block.block}): {error}.") from error
        if not built:
            continue
        is_single = len(section) == len(built) == 1 and "repeat" not in section[0].model_fields_set
        if is_single and title in ("stem", "head"):
            model.add_module(title, built[0])
        else:
            model.add_module(title, nn.Sequential(*built))
    return model


class _Builder:
    """Builds blocks one after another, and keeps track of the shape that flows between them.

    Each kind of block has a method of its name. That returns one module, and leaves `channels`, `size` and `form` as
    they are after it. It raises ValueError if the block does not fit.
    """

    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        _, self.channels, *self.size = parse_shape(spec.input)
        self.form = MAP

    def build(self, block: Block) -> list[nn.Module]:
        """Returns the modules for a block: one for each repeat, and for `vgg` a pool after them."""
        accepted = _READS.get(block.block, (MAP,))
        if self.form not in accepted:
            raise ValueError(f"it needs {' or '.join(accepted)}, but gets {self.form}")
        style = Style(
            norm=block.norm if "norm" in block.model_fields_set else self.spec.norm,
            activation=block.activation if "activation" in block.model_fields_set else self.spec.activation,
        )
        if block.shortcut is None:
            block = block.model_copy(update={"shortcut": self.spec.shortcut})
        make = getattr(self, f"_{block.block}")
        built = [make(block, style)]
        unstrided = block.model_copy(update={"stride": None})
        built += [make(unstrided, style) for _ in range(block.repeat - 1)]
        if block.block == "vgg":
            built.append(self._max_pool(Block(block="max_pool"), style))
        return built

    def _widen(self, block: Block) -> tuple[int, int]:
        """Moves on to the block's channels, and returns the counts before and after."""
        before = self.channels
        self.channels = block.channels or self.spec.num_classes
        return before, self.channels

    def _slide(self, kernel: int, stride: int, padding: int) -> None:
        """Moves on to the size that a sliding window leaves."""
        before = self.size
        self.size = [window_count(size, kernel, stride, padding) for size in before]
        if min(self.size) < 1:
            raise ValueError(f"its window of {kernel} does not fit a {before[0]}x{before[1]} map; use a larger input")

    def _first_conv(self, block: Block, style: Style, bias: bool | None) -> nn.Conv2d:
        """Returns the convolution that the block's own keys describe."""
        conv = style.conv(
            *self._widen(block),
            block.kernel or 3,
            block.stride or 1,
            padding=block.padding,
            dilation=block.dilation,
            groups=block.groups,
            bias=bias,
        )
        self._slide((conv.kernel_size[0] - 1) * block.dilation + 1, conv.stride[0], int(conv.padding[0]))
        return conv

    def _conv(self, block: Block, style: Style) -> nn.Module:
        return chain(style.unit(self._first_conv(block, style, block.bias)))

    def _vgg(self, block: Block, style: Style) -> nn.Module:
        return chain(style.unit(self._first_conv(block, style, bias=True)))

    def _nin(self, block: Block, style: Style) -> nn.Module:
        first = self._first_conv(block, style, block.bias)
        return chain(style.units(first, *(style.conv(self.channels, self.channels, 1) for _ in range(2))))

    def _inception(self, block: Block, style: Style) -> nn.Module:
        one, reduce3, three, reduce5, five, pooled = block.branches or []
        before = self.channels
        self.channels = one + three + five + pooled
        return blocks.Branches({
            "branch1": chain(style.unit(style.conv(before, one, 1))),
            "branch3": chain(style.units(style.conv(before, reduce3, 1), style.conv(reduce3, three, 3))),
            "branch5": chain(style.units(style.conv(before, reduce5, 1), style.conv(reduce5, five, 5))),
            "pooled": chain({"pool": nn.MaxPool2d(3, 1, 1), **style.unit(style.conv(before, pooled, 1))}),
        })  # fmt: skip

    def _residual(self, block: Block, style: Style) -> nn.Module:
        """Returns a basic or bottleneck block, with its activations after or before the convolutions."""
        before, after = self._widen(block)
        stride = block.stride or 1
        self._slide(1, stride, 0)
        if block.block.endswith("basic"):
            convs = [style.conv(before, after, 3, stride), style.conv(after, after, 3)]
        else:
            width = block.width or max(after // 4, 1)
            middle = style.conv(width, width, 3, stride, groups=block.groups)
            convs = [style.conv(before, width, 1), middle, style.conv(width, after, 1)]
        is_preactivated = block.block.startswith("preact")
        if not block.shortcut:
            return chain(style.preactivated(*convs) if is_preactivated else style.units(*convs))
        projection = style.conv(before, after, 1, stride) if (before, stride) != (after, 1) else None
        if is_preactivated:
            return _preactivated_residual(convs, projection, style)
        return _postactivated_residual(convs, projection, style)

    _basic = _bottleneck = _preact_basic = _preact_bottleneck = _residual

    def _dense(self, block: Block, style: Style) -> nn.Module:
        growth = block.growth or 0
        width = block.width or 4 * growth
        body = chain(style.preactivated(style.conv(self.channels, width, 1), style.conv(width, growth, 3)))
        self.channels += growth
        return blocks.DenseLayer(OrderedDict(body.named_children()))

    def _transition(self, block: Block, style: Style) -> nn.Module:
        before = self.channels
        if "channels" in block.model_fields_set:
            self._widen(block)
        else:
            self.channels = max(before // 2, 1)
        self._slide(2, 2, 0)
        return chain(style.preactivated(style.conv(before, self.channels, 1)) | {"pool": nn.AvgPool2d(2)})

    def _inverted_residual(self, block: Block, style: Style) -> nn.Module:
        before, after = self._widen(block)
        width = before * block.expansion
        kernel = block.kernel or 3
        stride = block.stride or 1
        if kernel % 2 == 0:
            raise ValueError("its kernel must be odd, to keep the map's size")
        self._slide(kernel, stride, kernel // 2)
        convs = [style.conv(before, width, 1)] if block.expansion > 1 else []
        convs += [style.conv(width, width, kernel, stride, groups=width), style.conv(width, after, 1)]
        body = chain(style.units(*convs, last_activated=False))
        if block.shortcut and before == after and stride == 1:
            return blocks.Residual(body, None, None)
        return body

    def _patches(self, block: Block, _: Style) -> nn.Module:
        kernel = block.kernel or 1
        self._slide(kernel, kernel, 0)
        self.form = TOKENS
        return blocks.Patches(*self._widen(block), kernel, self.size[0] * self.size[1])

    def _transformer(self, block: Block, style: Style) -> nn.Module:
        heads = block.heads or 1
        hidden = block.width or 4 * self.channels
        if self.channels % heads:
            raise ValueError(f"{self.channels} channels do not divide into {heads} heads")
        return blocks.Transformer(self.channels, heads, hidden, style.make_activation(), bool(block.shortcut))

    def _class_token(self, *_: object) -> nn.Module:
        self.form = VECTOR
        return blocks.ClassToken()

    def _pool(self, block: Block, _: Style) -> nn.Module:
        kernel = block.kernel or 2
        stride = block.stride or kernel
        padding = block.padding or 0
        if 2 * padding > kernel:
            raise ValueError("padding can be at most half of kernel")
        self._slide(kernel, stride, padding)
        pool_class = nn.MaxPool2d if block.block == "max_pool" else nn.AvgPool2d
        return pool_class(kernel, stride, padding)

    _max_pool = _avg_pool = _pool

    def _adaptive_pool(self, block: Block, _: Style) -> nn.Module:
        self.size = [block.size or 1] * 2
        return nn.AdaptiveAvgPool2d(self.size[0])

    def _global_pool(self, *_: object) -> nn.Module:
        is_map = self.form == MAP
        self.form = VECTOR
        if is_map:
            return chain({"pool": nn.AdaptiveAvgPool2d(1), "flatten": nn.Flatten()})
        return blocks.MeanToken()

    def _norm(self, _: Block, style: Style) -> nn.Module:
        if self.form == MAP:
            return chain(style.norm_and_activation(self.channels))
        return nn.LayerNorm(self.channels, eps=1e-6)

    def _dropout(self, block: Block, _: Style) -> nn.Module:
        return nn.Dropout(block.rate)

    def _linear(self, block: Block, style: Style) -> nn.Module:
        flatten = None
        if self.form == MAP:
            flatten = nn.Flatten()
            self.channels *= self.size[0] * self.size[1]
            self.form = VECTOR
        linear = nn.Linear(*self._widen(block), bias=block.bias is not False)
        activation = style.make_activation() if block.block == "linear" else None
        if flatten is None and activation is None:
            return linear
        return chain({"flatten": flatten, "linear": linear, "act": activation})

    _classifier = _linear


def _postactivated_residual(convs: list[nn.Conv2d], projection: nn.Conv2d | None, style: Style) -> nn.Module:
    """Returns a residual block whose last activation follows the sum."""
    body = chain(style.units(*convs, last_activated=False))
    shortcut = None if projection is None else chain(style.unit(projection, activated=False))
    return blocks.Residual(body, shortcut, style.make_activation())


def _preactivated_residual(convs: list[nn.Conv2d], projection: nn.Conv2d | None, style: Style) -> nn.Module:
    """Returns a residual block with a norm and an activation before each convolution, and none after the sum."""
    parts = style.preactivated(*convs)
    if projection is None:
        return blocks.Residual(chain(parts), None, None)
    shared = {name: parts.pop(name) for name in ("norm1", "act1")}  # the projection reads them too
    return chain(shared | {"residual": blocks.Residual(chain(parts), projection, None)})
