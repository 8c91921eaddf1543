"""Says what becomes of existing weights, in words that show whether a run has confirmed it."""

from collections.abc import Sequence

from dl_depth.features.checkpoints.keys import Keys
from dl_depth.features.checkpoints.view import verdict_blocks
from dl_depth.features.confirming.result import Confirmation
from dl_depth.features.diff.result import Change
from dl_depth.features.diff.weights import is_edit
from dl_depth.output.document import Block, Text

_BY_GRAPH = {
    "same": Text("Existing weights load, and the graph is the same."),
    "changed": Text("Existing weights load, but the graph differs, so they may compute something else.", "warning"),
}
_NOT_REACHED = Text("Existing weights load, but something has changed that this input does not show.", "warning")
_STALE_BUFFERS = Text(
    "Existing weights load, but bring back buffers that this code was not run on, so they may compute something else.",
    "warning",
)
_IN_BUFFERS = Text("Existing weights load, with their own buffers. A new model starts from others.", "warning")


def weights_blocks(
    verdict: str | None, keys: Keys | None, run: Confirmation | None, changes: Sequence[Change]
) -> list[Block]:
    """Returns the verdict on existing weights, and then what the run showed or why there was none."""
    if not verdict or not run:
        return []
    if run.outcome == "unconfirmed":
        if verdict == "incompatible":
            return verdict_blocks(verdict, keys)
        return [_BY_GRAPH[verdict], Text(f"No run confirms this, since {run.detail}.", "faint")]
    seen = f"{run.detail} ({run.source})" if run.source and run.detail.endswith(f"at {run.first_layer}") else run.detail
    if verdict == "incompatible":
        evidence = Text(f"On the same inputs, with the weights matched as far as they go, {seen}.")
        return [*verdict_blocks(verdict, keys), evidence]
    evidence = Text(f"On the same weights and inputs, {seen}.", "faint" if run.outcome == "same" else "plain")
    edits = list(filter(is_edit, changes))
    on_own_buffers = Text(f"On the same weights and inputs, and each model's own buffers, {seen}.")
    if run.outcome == "same" and any(change.in_saved_buffer for change in edits):
        return [_STALE_BUFFERS, on_own_buffers]
    if edits and all(change.in_saved_buffer for change in edits):
        return [_IN_BUFFERS, on_own_buffers]
    if verdict == "changed" and run.outcome == "same":
        return [_NOT_REACHED, evidence]
    return [*verdict_blocks(verdict, keys), evidence]
