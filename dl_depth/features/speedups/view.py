"""Shows speedups: for each, what it saves and where, the code to paste, and what to know about it."""

from collections.abc import Sequence

from dl_depth.features.speedups.result import Speedup, Withheld
from dl_depth.output.document import Block, Code, Text
from dl_depth.support.units import show_bytes, show_figure, show_share

_MOST_LINES = 8  # of code, where there is little room


def speedup_blocks(speedup: Speedup, pass_ms: float, *, hides_long_code: bool = False) -> list[Block]:
    """Returns one speedup. If it `hides_long_code`, that is left to the full output, and never cut."""
    lines = speedup.change.splitlines()
    if hides_long_code and len(lines) > _MOST_LINES:
        lines = [f"# {len(lines)} lines of code, which --all shows"]
    blocks: list[Block] = [Text(f"{speedup.title}{_place(speedup)}: {_savings(speedup, pass_ms)}", "good")]
    blocks += map(Code, lines)
    if remarks := [*speedup.notes, *_run_in_words(speedup)]:
        blocks.append(Text(" ".join(remarks), "faint"))
    return blocks


def rejection_blocks(rejected: Sequence[Speedup], *, is_brief: bool) -> list[Block]:
    """Returns a warning for each change that a real run has ruled out, and unless it `is_brief` those of no gain."""
    blocks: list[Block] = []
    for speedup in rejected:
        name = f'"{speedup.title}"{_place(speedup)}'
        if speedup.source and speedup.module:  # another module's call of that line may be advised
            name += f", for {speedup.module},"
        if speedup.run:
            blocks.append(Text(f"{name} is left out: a run with it failed, or gave other outputs.", "warning"))
        elif not is_brief:
            blocks.append(Text(f"{name} is left out: it would save no time here.", "faint"))
    return blocks


def withheld_blocks(withheld: Sequence[Withheld], *, is_brief: bool) -> list[Block]:
    """Returns a line for each change that gets no code. If it `is_brief`, only the first is spelled out."""
    lines = []
    for each in withheld:
        place = f" at {each.source}" if each.source else ""
        lines.append(f'No code for "{each.title}"{place}: {each.reason}.')
    if is_brief and len(lines) > 1:
        lines = [f"{lines[0]} --all has {len(lines) - 1} more."]
    return [Text(line, "faint") for line in lines]


def _place(speedup: Speedup) -> str:
    """Returns where a change is made: its line, or else its module, or nothing for the whole model."""
    if speedup.source and speedup.kind != "fold_batch_norm":
        return f" at {speedup.source}"
    return f" in {speedup.module}" if speedup.module and len(speedup.modules) == 1 else ""


def _savings(speedup: Speedup, pass_ms: float) -> str:
    time = f"{show_figure(abs(speedup.saved_ms))} ms ({show_share(abs(speedup.saved_ms), pass_ms)})"
    memory = show_bytes(abs(speedup.saved_bytes))
    if speedup.saved_ms <= 0:
        return f"saves {memory}, costs {time}"
    if speedup.saved_bytes < 0:
        return f"saves {time}, costs {memory}"
    return f"saves {time} and {memory}" if speedup.saved_bytes else f"saves {time}"


def _run_in_words(speedup: Speedup) -> list[str]:
    if speedup.not_run:
        return [f"Not run: {speedup.not_run}."]
    if speedup.run is None:
        return []
    before, after = speedup.run.ms_before, speedup.run.ms_after
    verdict = "" if after < before else ", so no faster"
    return [f"Run here: {show_figure(before)} to {show_figure(after)} ms{verdict}; outputs agree."]
