"""Builds a spec's blocks in order, following the shape that flows through them."""

from collections import OrderedDict

from torch import nn

from dl_depth.engine.graph.settings import window_count
from dl_depth.engine.graph.shapes import parse_shape
from dl_depth.engine.loaders.specs import blocks
from dl_depth.engine.loaders.specs.blocks import Style, chain
from dl_depth.engine.loaders.specs.spec import Block, Spec
from dl_depth.support.errors import DlDepthError

MAP, TOKENS, VECTOR = "a feature map", "tokens", "a vector"
_READS = {
    "transformer": (TOKENS,),
    "class_token": (TOKENS,),
    "global_pool": (MAP, TOKENS),
    **dict.fromkeys(("norm", "dropout", "linear", "classifier"), (MAP, TOKENS, VECTOR)),
}


def assemble(spec: Spec, name: str) -> nn.Sequential:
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
        if built:
            is_single = len(section) == len(built) == 1 and "repeat" not in section[0].model_fields_set
            model.add_module(title, built[0] if is_single and title in ("stem", "head") else nn.Sequential(*built))
    return model


class _Builder:
    """Has one method for each kind of block. Each returns one module, and leaves the shape as that module will."""

    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        _, self.channels, *self.size = parse_shape(spec.input)
        self.form = MAP

    def build(self, block: Block) -> list[nn.Module]:
        accepted = _READS.get(block.block, (MAP,))
        if self.form not in accepted:
            raise ValueError(f"it needs {' or '.join(accepted)}, but gets {self.form}")
        own = block.model_fields_set
        style = Style(*(getattr(block if key in own else self.spec, key) for key in Style._fields))
        block = block.model_copy(update={"shortcut": self.spec.shortcut if block.shortcut is None else block.shortcut})
        make = getattr(self, f"_{block.block}")
        later = block.model_copy(update={"stride": None})
        built = [make(later if index else block, style) for index in range(block.repeat)]
        return [*built, self._max_pool(Block(block="max_pool"), style)] if block.block == "vgg" else built

    def _widen(self, block: Block) -> tuple[int, int]:
        before, self.channels = self.channels, block.channels or self.spec.num_classes
        return before, self.channels

    def _slide(self, kernel: int, stride: int, padding: int) -> None:
        before, self.size = self.size, [window_count(size, kernel, stride, padding) for size in self.size]
        if min(self.size) < 1:
            raise ValueError(f"its window of {kernel} does not fit a {before[0]}x{before[1]} map; use a larger input")

    def _first_conv(self, block: Block, style: Style, **options: bool | None) -> nn.Conv2d:
        conv = style.conv(
            *self._widen(block), block.kernel or 3, block.stride or 1,
            padding=block.padding, dilation=block.dilation, groups=block.groups, bias=options.get("bias", block.bias),
        )  # fmt: skip
        self._slide((conv.kernel_size[0] - 1) * block.dilation + 1, conv.stride[0], int(conv.padding[0]))
        return conv

    def _conv(self, block: Block, style: Style) -> nn.Module:
        return chain(style.unit(self._first_conv(block, style)))

    def _vgg(self, block: Block, style: Style) -> nn.Module:
        return chain(style.unit(self._first_conv(block, style, bias=True)))

    def _nin(self, block: Block, style: Style) -> nn.Module:
        first = self._first_conv(block, style)
        return chain(style.units(first, *(style.conv(self.channels, self.channels, 1) for _ in range(2))))

    def _inception(self, block: Block, style: Style) -> nn.Module:
        one, reduce3, three, reduce5, five, pooled = block.branches or []
        before, self.channels = self.channels, one + three + five + pooled
        return blocks.Branches({
            "branch1": chain(style.unit(style.conv(before, one, 1))),
            "branch3": chain(style.units(style.conv(before, reduce3, 1), style.conv(reduce3, three, 3))),
            "branch5": chain(style.units(style.conv(before, reduce5, 1), style.conv(reduce5, five, 5))),
            "pooled": chain({"pool": nn.MaxPool2d(3, 1, 1), **style.unit(style.conv(before, pooled, 1))}),
        })  # fmt: skip

    def _residual(self, block: Block, style: Style) -> nn.Module:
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
        if not is_preactivated:
            body = chain(style.units(*convs, last_activated=False))
            shortcut = projection and chain(style.unit(projection, activated=False))
            return blocks.Residual(body, shortcut, style.make_activation())
        parts = style.preactivated(*convs)
        if projection is None:
            return blocks.Residual(chain(parts), None, None)
        shared = {name: parts.pop(name) for name in ("norm1", "act1")}  # the projection reads them too
        return chain(shared | {"residual": blocks.Residual(chain(parts), projection, None)})

    _basic = _bottleneck = _preact_basic = _preact_bottleneck = _residual

    def _dense(self, block: Block, style: Style) -> nn.Module:
        growth = block.growth or 0
        width = block.width or 4 * growth
        body = chain(style.preactivated(style.conv(self.channels, width, 1), style.conv(width, growth, 3)))
        self.channels += growth
        return blocks.DenseLayer(OrderedDict(body.named_children()))

    def _transition(self, block: Block, style: Style) -> nn.Module:
        before = self.channels
        self.channels = self._widen(block)[1] if "channels" in block.model_fields_set else max(before // 2, 1)
        self._slide(2, 2, 0)
        return chain(style.preactivated(style.conv(before, self.channels, 1)) | {"pool": nn.AvgPool2d(2)})

    def _inverted_residual(self, block: Block, style: Style) -> nn.Module:
        before, after = self._widen(block)
        width, kernel, stride = before * block.expansion, block.kernel or 3, block.stride or 1
        if kernel % 2 == 0:
            raise ValueError("its kernel must be odd, to keep the map's size")
        self._slide(kernel, stride, kernel // 2)
        convs = [style.conv(before, width, 1)] if block.expansion > 1 else []
        convs += [style.conv(width, width, kernel, stride, groups=width), style.conv(width, after, 1)]
        body = chain(style.units(*convs, last_activated=False))
        return blocks.Residual(body, None, None) if block.shortcut and (before, stride) == (after, 1) else body

    def _patches(self, block: Block, _: Style) -> nn.Module:
        kernel = block.kernel or 1
        self._slide(kernel, kernel, 0)
        self.form = TOKENS
        return blocks.Patches(*self._widen(block), kernel, self.size[0] * self.size[1])

    def _transformer(self, block: Block, style: Style) -> nn.Module:
        heads, hidden = block.heads or 1, block.width or 4 * self.channels
        if self.channels % heads:
            raise ValueError(f"{self.channels} channels do not divide into {heads} heads")
        return blocks.Transformer(self.channels, heads, hidden, style.make_activation(), bool(block.shortcut))

    def _class_token(self, *_: object) -> nn.Module:
        self.form = VECTOR
        return blocks.ClassToken()

    def _max_pool(self, block: Block, _: Style) -> nn.Module:
        kernel, padding = block.kernel or 2, block.padding or 0
        if 2 * padding > kernel:
            raise ValueError("padding can be at most half of kernel")
        self._slide(kernel, block.stride or kernel, padding)
        return (nn.MaxPool2d if block.block == "max_pool" else nn.AvgPool2d)(kernel, block.stride or kernel, padding)

    _avg_pool = _max_pool

    def _adaptive_pool(self, block: Block, _: Style) -> nn.Module:
        self.size = [block.size or 1] * 2
        return nn.AdaptiveAvgPool2d(self.size[0])

    def _global_pool(self, *_: object) -> nn.Module:
        form, self.form = self.form, VECTOR
        return chain({"pool": nn.AdaptiveAvgPool2d(1), "flatten": nn.Flatten()}) if form == MAP else blocks.MeanToken()

    def _norm(self, _: Block, style: Style) -> nn.Module:
        return chain(style.before(self.channels)) if self.form == MAP else nn.LayerNorm(self.channels, eps=1e-6)

    def _dropout(self, block: Block, _: Style) -> nn.Module:
        return nn.Dropout(block.rate)

    def _linear(self, block: Block, style: Style) -> nn.Module:
        flatten = nn.Flatten() if self.form == MAP else None
        if flatten:
            self.channels, self.form = self.channels * self.size[0] * self.size[1], VECTOR
        linear = nn.Linear(*self._widen(block), bias=block.bias is not False)
        activation = style.make_activation() if block.block == "linear" else None
        return chain({"flatten": flatten, "linear": linear, "act": activation}) if flatten or activation else linear

    _classifier = _linear
