"""What becomes of existing weights, and why a checkpoint does not load."""

import shlex

from dl_depth.engine.graph.module_paths import ancestors
from dl_depth.engine.graph.shapes import show_shape
from dl_depth.features.checkpoints.advice import advice_on_the_rest, hollow_advice, untied_finding
from dl_depth.features.checkpoints.fix_code import needs_unwrapping, write_fix
from dl_depth.features.checkpoints.keys import Keys, owner
from dl_depth.features.checkpoints.references import is_averaged
from dl_depth.features.checkpoints.result import Checkpoint
from dl_depth.output.document import Block, Code, Table, Text
from dl_depth.support.errors import listed
from dl_depth.support.records import grouped

_VERDICTS = {
    "same": Text("Existing weights load, and compute the same.", "good"),
    "changed": Text("Existing weights load, but compute something else.", "warning"),
    "incompatible": Text("Existing weights no longer load.", "warning"),
}
_MOST_ROWS = 8  # of each kind
_MOST_ERRORS = 3
_REGROUPINGS = {
    "split": "split its fused weights",
    "join": "fuse its separate weights",
    "reshape": "apply a reshape",
    "weight_norm": "fold its weight norms",
    "prune": "apply its pruning masks",
}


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
    if checkpoint.is_sound:
        blocks = _loading_blocks(checkpoint)
    elif checkpoint.hollow:
        blocks = [Text(f"{checkpoint.file} does not load.", "bad"), Text(hollow_advice(checkpoint.hollow))]
    else:
        blocks = _fault_blocks(checkpoint) + _fix_blocks(checkpoint)
        if not checkpoint.mended:
            blocks += advice_on_the_rest(checkpoint)
    if checkpoint.saved_once and (checkpoint.is_sound or checkpoint.mended):
        tied = listed(checkpoint.saved_once, most=2)
        blocks.append(Text(f"load_state_dict needs strict=False, since the file has {tied} only under a tied name."))
    return blocks + _other_weights_blocks(checkpoint) + [Text(note, "faint") for note in checkpoint.notes]


def _loading_blocks(checkpoint: Checkpoint) -> list[Block]:
    """Returns the verdict on a checkpoint that has every weight, with the code for it if `torch.load` will not do."""
    verdict = f"{checkpoint.file} loads"
    if checkpoint.judge == "from_pretrained":
        verdict += " with from_pretrained"
    if needs_unwrapping(checkpoint):
        verdict += ", once it is unwrapped:"
    elif checkpoint.judge == "from_pretrained":
        return [Text(f"{verdict}.", "good")]
    elif checkpoint.loading.startswith("{"):
        verdict += ", once its shards are merged:"
    elif "weights_only=False" in checkpoint.loading or checkpoint.loading.startswith("pickle"):
        verdict += ", if it is read like this:"
    else:
        return [Text(f"{verdict}.", "good")]
    return [Text(verdict, "good"), *map(Code, write_fix(checkpoint, {}, []))]


def _fault_blocks(checkpoint: Checkpoint) -> list[Block]:
    """Returns the verdict on a checkpoint that is not sound, and what is wrong with it."""
    verdict = "does not load"
    if checkpoint.loads:
        verdict = "loads, but wrongly"
    elif checkpoint.judge == "from_pretrained" and not (checkpoint.keys.resized or checkpoint.errors):
        verdict = "does not load in full"  # it only warns
    blocks: list[Block] = [Text(f"{checkpoint.file} {verdict}.", "bad")]
    if checkpoint.keys.count:
        blocks.append(_table(checkpoint.keys))
    blocks += [Text(f"{checkpoint.judge}: {error}") for error in checkpoint.errors[:_MOST_ERRORS]]
    if len(checkpoint.errors) > _MOST_ERRORS:
        blocks.append(Text(f"--json lists {len(checkpoint.errors) - _MOST_ERRORS:,} more errors.", "faint"))
    if checkpoint.untied:
        blocks.append(Text(untied_finding(checkpoint.untied)))
    return blocks


def _are_inferred(checkpoint: Checkpoint) -> bool:
    """Whether no argument is a saved size itself. Half as many heads have the shapes of heads half as wide."""
    sizes = {str(size) for resized in checkpoint.keys.resized for size in resized.saved}
    return bool(sizes) and all(value.isdigit() and value not in sizes for value in checkpoint.args.values())


def _fix_blocks(checkpoint: Checkpoint) -> list[Block]:
    """Returns the arguments and the code that mend a checkpoint, in whole or in part."""
    blocks: list[Block] = []
    lead = "Fix" if checkpoint.mended else "In part"
    if checkpoint.args:
        arguments = listed(f"{name}={value}" for name, value in checkpoint.args.items())
        if _are_inferred(checkpoint):
            doubt = "That fits its shapes. Other arguments may too, and would compute something else."
            blocks.append(Text(f"Was it built with {arguments}? {doubt}"))
        else:
            blocks.append(Text(f"{lead}: build the model with {arguments}."))
    renamed = checkpoint.keys.renamed if checkpoint.renamed is None else checkpoint.renamed
    kinds = dict.fromkeys(entry.kind for entry in checkpoint.regrouped)
    changes = [_REGROUPINGS[kind] for kind in kinds]
    if renamed:
        changes.append("rename its keys")
    if changes:
        blocks.append(Text(f"{lead}: {listed(changes)}."))
    elif needs_unwrapping(checkpoint):
        blocks.append(Text("The weights must be unwrapped, too:"))
    else:
        return blocks
    blocks += map(Code, write_fix(checkpoint, renamed, checkpoint.regrouped))
    if "split" in kinds or "join" in kinds:
        caveat = (
            "This takes the parts of a fused weight to lie one after another, in the order of its name. A model that "
            "interleaves them by head would load too, so compare the outputs with the old model's."
        )
        blocks.append(Text(caveat, "warning"))
    return blocks


def _other_weights_blocks(checkpoint: Checkpoint) -> list[Block]:
    """Returns the other weights in the file, averaged ones first, and how to choose them."""
    if not checkpoint.beside:
        return []
    averaged = [name for name in checkpoint.beside if is_averaged(name)]
    others = [name for name in checkpoint.beside if name not in averaged]
    holdings = []
    if averaged:
        holdings.append(f"averaged weights under {listed(averaged, most=4)}")
    if others:
        holdings.append(f"weights for this model under {listed(others, most=4)}")
    choice = shlex.quote(f"{checkpoint.file}#{(averaged or others)[0]}")
    return [Text(f"The file also holds {listed(holdings)}. To check those, give the file as {choice}")]
