"""What becomes of existing weights, and why a checkpoint does not load."""

import math
import pprint

from dl_depth.engine.graph.module_paths import ancestors
from dl_depth.engine.graph.shapes import show_shape
from dl_depth.features.checkpoints.keys import Keys, owner
from dl_depth.features.checkpoints.result import Checkpoint
from dl_depth.output.document import Block, Code, Table, Text
from dl_depth.support.errors import listed
from dl_depth.support.records import grouped

_VERDICTS = {
    "same": Text("Existing weights load, and compute the same.", "good"),
    "changed": Text("Existing weights load, but compute something else.", "warning"),
    "incompatible": Text("Existing weights no longer load.", "warning"),
}
_RENAMING = [
    "def renamed(key):",
    "    old = next(filter(key.startswith, names), '')",
    "    return names.get(old, '') + key[len(old):]",
    "state = {renamed(k): v for k, v in state.items()}",
]
_MOST_ROWS = 8  # of each kind


def verdict_blocks(verdict: str | None, keys: Keys | None) -> list[Block]:
    return [_VERDICTS[verdict], *([_table(keys, _MOST_ROWS // 2)] if keys else [])] if verdict else []


def _table(keys: Keys, most: int = _MOST_ROWS) -> Table:
    whole = set(keys.modules)
    sizes = {it.key: f" {show_shape(it.saved)} to {show_shape(it.wanted)}" for it in keys.resized}

    def module_of(key: str) -> str:
        return next((path for path in ancestors(key) if path in whole), owner(key))

    def detail(module: str, own: list[str]) -> str:
        names = ", ".join(key[len(module) :].lstrip(".") + sizes.get(key, "") for key in own)
        return f"all {len(own):,} keys" if module in whole and len(own) > 2 else names

    kinds = {
        kind: [(module, detail(module, its)) for module, its in grouped(own, module_of).items()]
        for kind, own in (("resized", sizes), ("missing", keys.missing), ("unexpected", keys.unexpected))
    }
    kinds["renamed"] = [(now.rstrip("."), f"was {was.rstrip('.') or '(model)'}") for was, now in keys.renamed.items()]
    for own in (own for own in kinds.values() if len(own) > most + 1):
        own[most:] = [(f"{len(own) - most:,} more", "--json lists them all")]
    rows = [[kind, module or "(model)", text] for kind, own in kinds.items() for module, text in own]
    return Table(["Keys", "Module", "Detail"], rows)


def checkpoint_blocks(checkpoint: Checkpoint | None) -> list[Block]:
    if checkpoint is None:
        return []
    keys, steps = checkpoint.keys, [f"state = {checkpoint.loading}"]
    if checkpoint.prefix:
        steps.append(f"state = {{k.removeprefix({checkpoint.prefix!r}): v for k, v in state.items()}}")
    if not keys.count:
        if _is_wrapped(checkpoint):
            return [Text(f"{checkpoint.file} loads, once it is unwrapped:", "good"), *map(Code, steps)]
        return [Text(f"{checkpoint.file} loads.", "good")]
    blocks: list[Block] = [Text(f"{checkpoint.file} does not load.", "bad"), _table(keys)]
    if checkpoint.args:
        arguments = listed(f"{name}={value}" for name, value in checkpoint.args.items())
        blocks.append(Text(f"{'Fix' if checkpoint.mended else 'In part'}: build the model with {arguments}."))
    if renamed := keys.renamed if checkpoint.renamed is None else checkpoint.renamed:
        steps += f"names = {pprint.pformat(renamed, width=68, sort_dicts=False)}".splitlines() + _RENAMING
        blocks += [Text(f"{'Fix' if checkpoint.mended else 'In part'}: rename its keys."), *map(Code, steps)]
    elif _is_wrapped(checkpoint):
        blocks += [Text("The weights must be unwrapped, too:"), *map(Code, steps)]
    if checkpoint.mended:
        return blocks
    if keys.ambiguous:
        advice = (
            f"Keys such as {keys.ambiguous[0]} have shapes that the model lacks elsewhere, and their names do not "
            "show which is which. A layer that kept its name may have moved too. Pair them by what each layer does: "
            "a wrong pair would load, and compute something else."
        )
    elif reshaped := [entry.key for entry in keys.resized if math.prod(entry.saved) == math.prod(entry.wanted)]:
        advice = f"{reshaped[0]} has the right number of elements, so a reshape or a transpose may keep its values."
    else:
        advice = (
            f"No constructor argument was found that mends {'the rest' if renamed or checkpoint.args else 'it'}. "
            "Without any resized keys it loads with strict=False, but then computes something else, and must be "
            "trained again."
        )
    return [*blocks, Text(advice)]


def _is_wrapped(checkpoint: Checkpoint) -> bool:
    return bool(checkpoint.prefix) or ")[" in checkpoint.loading
