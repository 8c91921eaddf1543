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
    """Returns what becomes of existing weights, and the keys that differ if they no longer load."""
    if not verdict:
        return []
    if not keys:
        return [_VERDICTS[verdict]]
    return [_VERDICTS[verdict], _table(keys, _MOST_ROWS // 2)]


def _table(keys: Keys, most: int = _MOST_ROWS) -> Table:
    """Returns the keys that differ, by module, with about `most` rows of each kind."""
    whole_modules = set(keys.modules)
    sizes = {entry.key: f" {show_shape(entry.saved)} to {show_shape(entry.wanted)}" for entry in keys.resized}

    def module_of(key: str) -> str:
        return next((path for path in ancestors(key) if path in whole_modules), owner(key))

    def detail(module: str, its_keys: list[str]) -> str:
        if module in whole_modules and len(its_keys) > 2:
            return f"all {len(its_keys):,} keys"
        return ", ".join(key[len(module) :].lstrip(".") + sizes.get(key, "") for key in its_keys)

    by_kind = {}
    for kind, names in (("resized", list(sizes)), ("missing", keys.missing), ("unexpected", keys.unexpected)):
        by_kind[kind] = [(module, detail(module, its_keys)) for module, its_keys in grouped(names, module_of).items()]
    by_kind["renamed"] = [(now.rstrip("."), f"was {was.rstrip('.') or '(model)'}") for was, now in keys.renamed.items()]
    rows = []
    for kind, entries in by_kind.items():
        if len(entries) > most + 1:
            entries = [*entries[:most], (f"{len(entries) - most:,} more", "--json lists them all")]
        rows += [[kind, module or "(model)", text] for module, text in entries]
    return Table(["Keys", "Module", "Detail"], rows)


def checkpoint_blocks(checkpoint: Checkpoint | None) -> list[Block]:
    """Returns whether a checkpoint loads, and if not, why and what to do."""
    if checkpoint is None:
        return []
    keys = checkpoint.keys
    if not keys.count:
        return _loading_blocks(checkpoint)
    blocks: list[Block] = [Text(f"{checkpoint.file} does not load.", "bad"), _table(keys)]
    lead = "Fix" if checkpoint.mended else "In part"
    if checkpoint.args:
        arguments = listed(f"{name}={value}" for name, value in checkpoint.args.items())
        blocks.append(Text(f"{lead}: build the model with {arguments}."))
    renamed = keys.renamed if checkpoint.renamed is None else checkpoint.renamed
    if renamed:
        names = f"names = {pprint.pformat(renamed, width=68, sort_dicts=False)}".splitlines()
        blocks += [Text(f"{lead}: rename its keys."), *map(Code, _unwrapping_code(checkpoint) + names + _RENAMING)]
    elif _is_wrapped(checkpoint):
        blocks += [Text("The weights must be unwrapped, too:"), *map(Code, _unwrapping_code(checkpoint))]
    if not checkpoint.mended:
        blocks.append(Text(_advice_on_the_rest(keys, is_partly_mended=bool(renamed or checkpoint.args))))
    return blocks


def _loading_blocks(checkpoint: Checkpoint) -> list[Block]:
    """Returns the verdict on a checkpoint that has every weight, with what it takes to load it."""
    blocks: list[Block] = [Text(f"{checkpoint.file} loads.", "good")]
    if _is_wrapped(checkpoint):
        blocks = [Text(f"{checkpoint.file} loads, once it is unwrapped:", "good")]
        blocks += map(Code, _unwrapping_code(checkpoint))
    if checkpoint.saved_once:
        tied = listed(checkpoint.saved_once, most=2)
        blocks.append(Text(f"load_state_dict needs strict=False, since the file has {tied} only under a tied name."))
    return blocks


def _unwrapping_code(checkpoint: Checkpoint) -> list[str]:
    """Returns the lines of Python that give the file's state dict, without the prefix on its keys."""
    lines = [f"state = {checkpoint.loading}"]
    if checkpoint.prefix:
        lines.append(f"state = {{k.removeprefix({checkpoint.prefix!r}): v for k, v in state.items()}}")
    return lines


def _advice_on_the_rest(keys: Keys, *, is_partly_mended: bool) -> str:
    """Returns what to do about the keys that neither an argument nor a renaming mends."""
    if keys.ambiguous:
        return (
            f"Keys such as {keys.ambiguous[0]} have shapes that the model lacks elsewhere, and dldepth cannot tell "
            "which is which. A layer that kept its name may have moved too. Pair them by what each layer does: "
            "a wrong pair would load, and compute something else."
        )
    for entry in keys.resized:
        if math.prod(entry.saved) == math.prod(entry.wanted):
            return f"{entry.key} has the right number of elements, so a reshape or a transpose may keep its values."
    return (
        f"No constructor argument was found that mends {'the rest' if is_partly_mended else 'it'}. Without any resized "
        "keys it loads with strict=False. It may then compute something else, so compare its outputs."
    )


def _is_wrapped(checkpoint: Checkpoint) -> bool:
    """Returns whether the weights lie under a key of the file, or all have a prefix."""
    return bool(checkpoint.prefix) or ")[" in checkpoint.loading
