"""A step on weights of 16 bits, and what it would need with float32 master weights, as mixed precision keeps."""

from collections import Counter
from dataclasses import replace

from dl_depth.features.hardware.needs import Needs
from dl_depth.features.train_step.result import AMP_DTYPES
from dl_depth.features.train_step.steps import Steps
from dl_depth.support.errors import DlDepthError

# Float32 at most doubles each tensor, and autocast adds at most a copy of each in 16 bits.
_MOST_GROWTH = 3


def trained_dtype(steps: Steps) -> str | None:
    """Returns the dtype in which most of the trained weights are kept between steps."""
    built = steps.iteration.model.traces[
        "forward"
    ]  # the step's own trace has them as FSDP's mixed precision casts them
    elements: Counter[str] = Counter()
    for value in built.values:
        if value.parameter is not None and built.parameters[value.parameter].trainable:
            elements[value.dtype] += built.parameters[value.parameter].elements
    return max(elements, key=elements.__getitem__, default=None)


def needs_with_masters(steps: Steps, needs: Needs) -> Needs | None:
    """Returns what the step needs with float32 master weights, if it fits only without them, and otherwise None.

    `needs` are those of the step as it is.
    """
    dtype = trained_dtype(steps)
    settings = steps.iteration.settings
    if dtype not in AMP_DTYPES or not needs.fits or _MOST_GROWTH * needs.total <= needs.memory_bytes:
        return None
    mixed = replace(steps.iteration, settings=settings._replace(amp=settings.amp or dtype), dtype="float32")
    try:
        with_masters = steps.timeline(mixed).needs(needs.memory_bytes)
    except DlDepthError:  # the model does not run in mixed precision
        return None
    return None if with_masters.fits else with_masters
