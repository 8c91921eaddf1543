"""The limits that a model breaks."""

from collections.abc import Sequence

from dl_depth.features.profile.report import Violation
from dl_depth.output.document import Block, Text


def violation_blocks(violations: Sequence[Violation], *, named: bool = False) -> list[Block]:
    """Returns a line for each broken limit. With `named`, each starts with the name of its model."""
    return [Text(f"{broken.model}: {broken.message}" if named else broken.message, "bad") for broken in violations]
