"""What an operator does with the axes of its first operand. A node without settings works element by element.

The `repr` of these records goes into the digests that baselines store, so their names and fields must stay.
"""

from typing import Literal, NamedTuple

Sizes = tuple[int, ...]


class Convolution(NamedTuple):
    """A convolution over the last axes, with the arguments that `torch.nn` gives it."""

    in_channels: int
    out_channels: int
    kernel_size: Sizes
    stride: Sizes
    padding: Sizes
    dilation: Sizes
    groups: int
    bias: bool
    transposed: bool
    output_padding: Sizes = ()  # empty if there is none


class Product(NamedTuple):
    """A matrix product, with the arguments of the `nn.Linear` that would do it."""

    in_features: int
    out_features: int
    bias: bool


class Sliding(NamedTuple):
    """A pool, or `unfold`, over the last axes."""

    kernel_size: Sizes
    stride: Sizes
    padding: Sizes
    dilation: Sizes


def window_count(size: int, kernel: int, stride: int, padding: int, dilation: int = 1) -> int:
    """Returns how many windows fit along an axis. Under 1, none does."""
    return (size + 2 * padding - (kernel - 1) * dilation - 1) // stride + 1


class Adaptive(NamedTuple):
    """A pool that is given the size of its result."""

    output_size: Sizes


class Fold(NamedTuple):
    """Adds up the windows that `unfold` cut out."""

    windows: Sliding


class Unfold(NamedTuple):
    """`Tensor.unfold`: windows along one axis, whose contents make a new last axis."""

    axis: int
    size: int
    step: int


class Resize(NamedTuple):
    """Interpolation along the last axes."""

    rank: int  # how many axes
    taps: int = 1  # the positions that it reads along each: 1 for nearest, 2 for linear, 4 for cubic
    alignment: Literal["starts", "centres", "corners"] = "starts"  # the points of the two grids that coincide
    antialias: bool = False


class Unshuffle(NamedTuple):
    """Moves blocks of positions along the last axes into the channels."""

    rank: int  # how many axes


class Repeat(NamedTuple):
    """Repeats each position along an axis."""

    axis: int
    times: int


class NewAxis(NamedTuple):
    """Adds an axis."""

    axis: int  # of the result


class Join(NamedTuple):
    """Concatenates its operands along an axis, or stacks them along a new one."""

    axis: int  # of the result
    is_new_axis: bool


class Reduce(NamedTuple):
    """Combines all the positions along these axes, as a sum or a maximum does."""

    axes: Sizes


class Mix(NamedTuple):
    """Each position may read any other along these axes, as in a running sum or a sort."""

    axes: Sizes
    is_fourier: bool = False
    steps: int = 1  # that a recurrent layer takes, one after another


class GroupNorm(NamedTuple):
    """Normalises over groups of channels."""

    groups: int


class Equals(NamedTuple):
    """An element-wise test for one number, or against it."""

    number: float


class Permute(NamedTuple):
    """Reorders the axes."""

    order: Sizes  # the old axis behind each new one


class Slice(NamedTuple):
    """Takes evenly spaced positions along an axis."""

    axis: int
    start: int
    step: int


class Split(NamedTuple):
    """Cuts the operand into several results."""

    axis: int  # along which the results lie end to end


class Select(NamedTuple):
    """Takes one position along an axis for each result."""

    axis: int  # which the result lacks
    start: int = 0  # the index of the first result; any others follow it


class Flip(NamedTuple):
    """Reverses the positions along these axes."""

    axes: Sizes
    order: Sizes  # of the axes afterwards, since a rotation also swaps two


class Roll(NamedTuple):
    """Shifts the positions along these axes, with wrap-around."""

    axes: Sizes
    shifts: Sizes


class Pad(NamedTuple):
    """Adds positions at the ends of the last axes."""

    before: Sizes  # how many it adds in front, along each
    mode: str


Settings = (
    Convolution | Product | Sliding | Adaptive | Resize | Join | Reduce | Mix | GroupNorm | Permute | Slice | Select
    | Roll | Pad | Equals | Fold | Unfold | Unshuffle | Repeat | NewAxis | Split | Flip | None
)  # fmt: skip
