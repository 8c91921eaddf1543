"""Shape problems and verdicts, worded the same in every command."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from dl_depth.engine.graph.shapes import show_shape
from dl_depth.features.shapes.merges import Merge, Problem, code_lines, explain_each, fix_lines
from dl_depth.output.document import Block, Code, Table, Text
from dl_depth.support.errors import listed
from dl_depth.support.units import counted

_MOST_LAYERS = 12
# The singular and the plural for each kind of problem.
_NOUNS = {
    "mismatch": ("mismatch", "mismatches"),
    "error": ("error", "errors"),
    "broadcast": ("accidental broadcast", "accidental broadcasts"),
    "batch": ("change of the batch size", "changes of the batch size"),
}


def verdict(merges: list[Merge], problems: list[Problem]) -> Text:
    """Returns a phrase that counts the problems by kind, or else the merges that fit."""
    if problems:
        kinds = Counter(problem.kind for problem, _ in explain_each(problems))
        return Text(listed(counted(kinds[kind], *nouns) for kind, nouns in _NOUNS.items() if kinds[kind]), "bad")
    if not merges:
        return Text("no residual sums or concatenations")
    counts = Counter("concatenation" if merge.kind == "concatenation" else "residual sum" for merge in merges)
    found = listed(counted(counts[noun], noun) for noun in ("residual sum", "concatenation") if counts[noun])
    verb = "fits" if len(merges) == 1 else "fit"
    return Text(f"{found} {verb}", "good")


def problem_blocks(
    problems: list[Problem], *, with_fixes: bool = True, has_allow_option: bool = False, stops: bool = False
) -> list[Block]:
    """Returns each problem's heading, its details and its fix, and how to allow one that runs.

    Fixes are left out where another size of input cures everything. One line then says how to keep the input.
    `stops` means that the model raises an error even with all the fixes.
    """
    still_fails = stops or any(not problem.runs and not problem.fix["code"] for problem in problems)
    blocks: list[Block] = []
    for problem, (heading, *details) in explain_each(problems):
        blocks += [Text(heading, "bad"), *map(Text, details)]
        if with_fixes:
            blocks += fix_blocks(problem, still_fails=still_fails)
    if not with_fixes:
        blocks += _how_to_keep_the_input(problems)
    if allowable := next((problem for problem in problems if problem.runs), None):
        if has_allow_option:
            blocks.append(Text(how_to_allow(allowable.module, allowable.source), "faint"))
        elif allowable.source:
            blocks.append(Text('If that is meant, end its line with "# dldepth: allow".', "faint"))
    return blocks


def _how_to_keep_the_input(problems: list[Problem]) -> list[Block]:
    for problem in problems:
        if args := problem.fix.get("args"):
            written = listed(f"{name}={value}" for name, value in args.items())
            return [Text(f"To keep this input, build the model with {written}.", "faint")]
    if any(problem.fix["code"] for problem in problems):
        return [Text("To keep this input and change the model, add --all for a fix.", "faint")]
    return []


def fix_blocks(problem: Problem, *, still_fails: bool = False) -> list[Block]:
    """Returns a fix's advice and code, what its layer costs, and the batch sizes at which it ran."""
    fix = problem.fix
    advice, *code = fix_lines(fix)
    blocks: list[Block] = [Text(advice), *map(Code, code)]
    for number, alternative in enumerate(fix.get("alternatives", ())):
        blocks += _alternative_blocks(alternative, "Or" if number else "Either")
    if assumption := fix.get("assumes"):
        blocks.append(Text(f"It assumes that {assumption}."))
    if warning := fix.get("warning"):
        blocks.append(Text(warning, "warning"))
    if fix["params"] and problem.shapes:
        blocks.append(Text(_describe_cost(problem), "faint"))
    batches = fix.get("batches") or []
    if batches and still_fails:
        blocks.append(
            Text("It gets past this line, but the model still fails, so the cause may lie elsewhere.", "warning")
        )
    elif len(batches) > 1:
        blocks.append(Text(f"It was run at batches of {listed(map(str, batches))}.", "faint"))
    elif batches:
        blocks.append(Text(f"It was run at a batch of {batches[0]}. At another, the model fails elsewhere.", "faint"))
    return blocks


def _alternative_blocks(alternative: dict[str, Any], lead: str) -> list[Block]:
    """Returns one of several edits that run: what it assumes, its code, and the output that it gives."""
    assumption = alternative["assumes"]
    blocks: list[Block] = [Text(f"{lead}, if {assumption}:" if assumption else f"{lead}:")]
    blocks += map(Code, code_lines(alternative["code"]))
    if shapes := alternative["output_shapes"]:
        blocks.append(Text(f"The model then gives {listed(map(show_shape, shapes), most=3)}."))
    return blocks


def _describe_cost(problem: Problem) -> str:
    text = f"It has {problem.fix['params']:,} parameters"
    if macs := problem.fix["macs"]:
        text += f" and takes {macs:,} MACs"
        is_batch_symbolic = isinstance(problem.shapes[0][0], str)
        if is_batch_symbolic:
            text += " a sample"
    return f"{text}."


def how_to_allow(module: str, source: str | None) -> str:
    """Returns the sentence that says how to accept a finding in this module, on this line."""
    option = f"add --allow {module or source or '.'}"
    if source:
        return f'If that is meant, end its line with "# dldepth: allow", or {option}'
    return f"If that is meant, {option}"


def last_layers(headings: list[str], rows: Sequence[Any], when: str) -> list[Block]:
    """Returns a table of the last few layers, if there are any. `when` ends its title, as in "that ran"."""
    if not rows:
        return []
    part = f"The last {_MOST_LAYERS} of the {len(rows)} layers" if len(rows) > _MOST_LAYERS else "Layers"
    return [Table(headings, rows[-_MOST_LAYERS:], title=f"{part} {when}")]
