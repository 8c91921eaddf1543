"""Shape problems and verdicts, worded the same in every command."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from dl_depth.features.shapes.merges import Merge, Problem, explain_each, fix_lines
from dl_depth.output.document import Block, Code, Table, Text
from dl_depth.support.errors import listed
from dl_depth.support.units import counted

_MOST_LAYERS = 12
_NOUNS = {
    "mismatch": ("mismatch", "mismatches"),
    "broadcast": ("accidental broadcast", "accidental broadcasts"),
    "batch": ("change of the batch size", "changes of the batch size"),
}


def verdict(merges: list[Merge], problems: list[Problem]) -> Text:
    if problems:
        kinds = Counter(problem.kind for problem in problems)
        return Text(listed(counted(kinds[kind], *nouns) for kind, nouns in _NOUNS.items() if kinds[kind]), "bad")
    if not merges:
        return Text("no residual sums or concatenations")
    nouns = Counter("concatenation" if merge.kind == "concatenation" else "residual sum" for merge in merges)
    found = listed(counted(nouns[noun], noun) for noun in sorted(nouns, reverse=True))
    return Text(f"{found} {'fits' if len(merges) == 1 else 'fit'}", "good")


def problem_blocks(problems: list[Problem]) -> list[Block]:
    blocks: list[Block] = []
    for problem, (heading, *details) in explain_each(problems):
        blocks += [Text(heading, "bad"), *map(Text, details), *fix_blocks(problem)]
    return blocks


def fix_blocks(problem: Problem) -> list[Block]:
    fix = problem.fix
    advice, *code = fix_lines(fix)
    blocks: list[Block] = [Text(advice), *map(Code, code)]
    if fix["params"]:
        each = " a sample" if isinstance(problem.shapes[0][0], str) else ""
        cost = f" and takes {fix['macs']:,} MACs{each}" if fix["macs"] else ""
        blocks.append(Text(f"It has {fix['params']:,} parameters{cost}.", "faint"))
    if batches := fix.get("batches"):
        only = f"a batch of {batches[0]}. At another, the model fails elsewhere"
        ran = f"batches of {listed(map(str, batches))}" if len(batches) > 1 else only
        blocks.append(Text(f"It was run at {ran}.", "faint"))
    return blocks


def last_layers(headings: list[str], rows: Sequence[Any], when: str) -> list[Block]:
    part = f"The last {_MOST_LAYERS} of the {len(rows)} layers" if len(rows) > _MOST_LAYERS else "Layers"
    return [Table(headings, rows[-_MOST_LAYERS:], title=f"{part} {when}")] if rows else []
