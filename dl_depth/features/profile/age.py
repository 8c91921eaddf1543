"""Works out how old a stored report or baseline is, and says what of it can be compared.

No other module draws conclusions from a field that is missing. Files were first written without a `rules_version`, so
the age of those is told by the fields that they have. `features.diff.migration` acts on the answer.
"""

from typing import Any, NamedTuple

from dl_depth.output.result import RULES_VERSION

_UNVERSIONED = 1  # the `rules_version` of a file that states none
# The first versions with today's rules for each of these.
_FORECASTS = 3
_RECEPTIVE_FIELD = 4
_STACKS = 4


class Age(NamedTuple):
    """What a report or baseline holds, and the rules that it was worked out by. The defaults are today's."""

    rules_version: int = RULES_VERSION
    has_traits: bool = True  # the traits of its layers, and what the model returns
    has_behaviour: bool = True  # its keys, constants and training pass, which a saved report may lack even today
    has_run: bool = True  # a fingerprint, or the reason why it has none; a report never does
    has_guessed_dropouts: bool = False  # some of its rates were guessed from the names of attributes
    # Zeros carried paths, and a 1x1 layer was a projection shortcut even behind an activation of its own.
    has_first_path_rules: bool = False
    has_first_stack_rule: bool = False  # a stack was no sum if it was averaged, or spelled with `cat`


def age_of(rules_version: int, totals: Any, *, returned: object, behaviour: object, run: object = None) -> Age:
    """Returns the age of a report or baseline that has these fields, each of which is None if it is missing."""
    # Live totals came with today's rules for paths. A model that returns no tensor has none either, but has no paths.
    has_first_path_rules = rules_version == _UNVERSIONED and totals.live_macs is None
    return Age(
        rules_version=rules_version,
        has_traits=returned is not None,
        has_behaviour=behaviour is not None,
        has_run=run is not None,
        has_guessed_dropouts=holds_least_memory_only(totals),  # one release ended both
        has_first_path_rules=has_first_path_rules,
        has_first_stack_rule=rules_version < _STACKS,
    )


def holds_least_memory_only(totals: Any) -> bool:
    """Whether `activation_memory` in these totals is what is now called `least_activation_memory`."""
    return totals.least_activation_memory is None


def incomparable_metrics(stored: Age, current: Age) -> list[str]:
    """Returns the metrics that the two measured by different rules, and that cannot be worked out again from layers."""
    metrics = []
    older, newer = sorted((stored.rules_version, current.rules_version))
    if older != newer and older < _RECEPTIVE_FIELD:
        metrics.append("receptive_field")
    if older != newer and older < _FORECASTS:
        metrics += ["forecast", "train_forecast", "decode_forecast"]
    if stored.has_first_path_rules != current.has_first_path_rules:
        metrics.append("gradient_depth")
    return metrics
