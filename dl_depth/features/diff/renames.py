"""Modules that kept their place in the graph and got another name."""

import functools
import re
from collections import defaultdict
from collections.abc import Iterable
from difflib import SequenceMatcher

from dl_depth.engine.graph.module_paths import common_module
from dl_depth.features.diff.ordering import Pair, own_facts


def find_renames(pairs: Iterable[Pair], *, ignore_numbering: bool) -> list[tuple[str, str, str]]:
    """The old module, the new one and a description, once for each changed name however many layers it holds.

    An index in a `Sequential` is never a name. With `ignore_numbering`, nor is the 3 of `layer3`.
    """
    index = r"[0-9]+" if ignore_numbering else r"(?<![^.])[0-9]+(?![^.])"
    found: dict[tuple[str, str], list[tuple[str, str]]] = defaultdict(list)
    examples: dict[tuple[str, str], tuple[str, str]] = {}
    for old, new in pairs:
        if not old or not new or old.module == new.module or own_facts(old) != own_facts(new):
            continue
        if not old.params and any(layer.is_function for layer in (old, new)):
            continue  # F.relu for nn.ReLU
        before, after = old.module.split("."), new.module.split(".")
        patterns = [re.sub(index, "N", layer.module) for layer in (old, new)]
        for key, old_end, new_end in _differences(*patterns):
            lengths = [part.count(".") + bool(part) for part in key]
            parts = before[old_end - lengths[0] : old_end], after[new_end - lengths[1] : new_end]
            examples.setdefault(key, (".".join(parts[0]), ".".join(parts[1])))
            found[key].append((".".join(before[:old_end]), ".".join(after[:new_end])))
    renames = []
    for key, places in found.items():
        was, now = examples[key]
        olds, news = (list(dict.fromkeys(side)) for side in zip(*places, strict=True))
        if len(news) == 1 and was and now:
            renames.append((common_module(olds), news[0], f"was {common_module(olds) or was}"))
        else:
            what = f"{was} is now {now}" if was and now else f"now inside {now}" if now else f"no longer inside {was}"
            what += f", in {len(news)} places" if len(news) > 1 else ""
            renames.append((common_module(olds), common_module(news), what))
    return renames


@functools.lru_cache(4096)
def _differences(old: str, new: str) -> list[tuple[tuple[str, str], int, int]]:
    """Each run of path parts that differs, and where it ends in each path."""
    before, after = old.split("."), new.split(".")
    runs = SequenceMatcher(None, before, after, autojunk=False).get_opcodes()
    return [((".".join(before[a:b]), ".".join(after[c:d])), b, d) for tag, a, b, c, d in runs if tag != "equal"]
