"""Shows the answer of `bottleneck` on one screen: the speedups, the top of each ranking, and a few rewrites."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from dl_depth.features.bottleneck.result import Bottlenecks
from dl_depth.features.bottleneck.sections import (
    leading_layers,
    opening_sentence,
    rewrite_rows,
    speedup_section,
    stage_table,
    type_table,
    warnings_of,
)
from dl_depth.features.hardware.view import show_forecast
from dl_depth.features.speedups.result import Speedup
from dl_depth.features.train_step.result import OPTIMIZERS, TrainStep
from dl_depth.output.document import Block, Document, Screen, Text
from dl_depth.output.formats.terminal import to_terminal
from dl_depth.support.units import show_bytes, show_count, show_figure

MOST_LINES = 40
_WORTH_SHOWING = 0.01  # of the pass's time or memory


class _Room(NamedTuple):
    """How much of each part is shown."""

    speedups: int
    rows: int  # of each ranking
    rewrites: int
    has_stages: bool = False
    hides_long_code: bool = False


def brief_blocks(found: Bottlenecks, title: str, width: int) -> list[Block]:
    """Returns as much as fits in `MOST_LINES` at this width. The rankings give way before the speedups do."""
    speedups = [speedup for speedup in found.speedups if _is_worth_showing(speedup, found)]
    most_lines = MOST_LINES - (3 if found.guess else 0)  # a guess gets a note of its own
    for room in _rooms(len(speedups), found.top):
        blocks = _blocks(found, speedups, room)
        lines = to_terminal(Document(title, blocks, list), Screen(width)).splitlines()
        if sum(math.ceil(len(line) / width) or 1 for line in lines) <= most_lines:  # a terminal wraps long code
            break
    return blocks


def _is_worth_showing(speedup: Speedup, found: Bottlenecks) -> bool:
    saves_time = speedup.saved_ms >= _WORTH_SHOWING * (found.speedups_baseline_ms or 0)
    return saves_time or speedup.saved_bytes >= _WORTH_SHOWING * found.peak_activation_bytes > 0


def _rooms(speedups: int, top: int) -> Iterator[_Room]:
    """Yields ever smaller choices of what to show."""
    yield _Room(speedups, top, 3, has_stages=True)
    yield _Room(speedups, min(top, 3), 3, has_stages=True)
    yield _Room(speedups, top, 3)
    yield _Room(speedups, min(top, 3), 2)
    yield _Room(speedups, min(top, 2), 1)
    for fewer in range(speedups, min(speedups, 1) - 1, -1):
        yield _Room(fewer, min(top, 2), 1, hides_long_code=True)
    yield _Room(min(speedups, 1), 1, 0, hides_long_code=True)
    yield _Room(0, 1, 0)


def _blocks(found: Bottlenecks, speedups: list[Speedup], room: _Room) -> list[Block]:
    blocks = speedup_section(found, speedups[: room.speedups], is_brief=True, hides_long_code=room.hides_long_code)
    if found.forecast and not blocks:  # the heading of the speedups names the device otherwise
        blocks.append(Text(f"Forecast on {found.forecast.conditions}: {show_forecast(found.forecast)}"))
    blocks.append(Text(opening_sentence(found), "heading"))
    if found.train_step:
        blocks.append(Text(_step_in_words(found.train_step)))
    blocks += warnings_of(found)
    blocks += type_table(found, room.rows, title="")
    if room.has_stages:
        blocks += stage_table(found, room.rows, title="")
    blocks += leading_layers(found, room.rows)
    blocks += rewrite_rows(found, room.rewrites)
    blocks.append(Text("--all shows every speedup, ranking and rewrite.", "faint"))
    return blocks


def _step_in_words(step: TrainStep) -> str:
    """Returns what a training step takes in all. The speedups and the times beside it are of the forward pass."""
    time = f", {show_figure(step.forecast.ms)} ms" if step.forecast else ""
    optimizer = OPTIMIZERS[step.settings.optimizer].label
    memory = show_bytes(step.memory.peak_bytes)
    return f"A step with {optimizer} takes {show_count(step.macs.total)} MACs{time} and {memory}."
