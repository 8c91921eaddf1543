"""What a baseline keeps of a real run on made-up weights. `features.confirming` takes it and compares it."""

from typing import Literal

from dl_depth.support.records import Record

Sketch = tuple[float, float, float]  # a tensor's norm, and its projections on fixed random directions


class Recipe(Record, frozen=True):
    """How a run's weights and inputs were made. A model that is to be compared with it gets the same."""

    dtype: Literal["float32", "float64"] = "float64"
    gain: float = 1.4  # a matrix's elements have this standard deviation, over the root of its fan-in
    adds_identity: bool = False  # to each square matrix, so that its determinant is positive
    factors: dict[str, float] = {}  # by which the code multiplies a matrix before use, and which are undone; by key
    batch: int | None = None  # in place of the given one
    integers: list[tuple[int, int, int]] = []  # the position of each input that is spread, and its start and stop
    pads: bool = False  # masks, lengths and labels are not the same throughout, and some floats are zero
    least_padding: int = 1  # elements at the end of a mask
    special_tokens: list[int] = []  # with `pads`, the last sample of each spread input ends in these
    trained_buffers: list[str] = []  # the keys of those that are made up as weights are
    ties: dict[str, str] = {}  # the key whose numbers each of these gets, since the two were one weight
    draws_low: bool = False  # the second number of each uniform draw is near 0, so that a rare choice is taken
    steps_weights: bool = False  # trained weights move before the last pass, so that a stale cache shows
    label_kind: str | None = None  # of the labels that it is given in training
    keeps_casts: bool = False  # what the constructor casts to 16 bits keeps that dtype, since the code checks it
    skips_counters: bool = False  # a norm's count of batches is not compared; what it changes shows in the statistics


class Fingerprint(Record, frozen=True):
    """Sketches of what one run computed."""

    recipe: Recipe
    # By a mode and a subject, as in "training gradients"; and then by the key of an output or the path of a module.
    sketches: dict[str, dict[str, Sketch]]
    has_nan: bool = False  # among its outputs
    operators: str | None = None  # a digest of those that ran, and of their sizes, if values can steer the model
    # What each weight layer was given while all of them gave made-up outputs: by the mode, and then by its path.
    # Training lists only those that differ from eval mode.
    spans: dict[str, dict[str, Sketch]] = {}
