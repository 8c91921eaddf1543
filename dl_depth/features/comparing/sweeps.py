"""--sweep: a plan for each value of a constructor argument, or of a symbol in the inputs' shapes."""

import itertools
import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from dl_depth.engine.loaders.symbols import has_symbol, with_symbol
from dl_depth.features.profile.plan import Plan
from dl_depth.support.arguments import are_codes, parse_value
from dl_depth.support.errors import DlDepthError

MOST_COMBINATIONS = 500
Sweep = Mapping[str, Sequence[Any]]
# A comma outside any brackets.
_COMMA = re.compile(r",(?![^(\[]*[)\]])")


def parse_sweep(texts: Sequence[str]) -> dict[str, list[Any]]:
    """
    >>> parse_sweep(["S = 160, 224", "act=relu,gelu", "size=(1,3),(3,3)"])
    {'S': [160, 224], 'act': ['relu', 'gelu'], 'size': [(1, 3), (3, 3)]}
    """
    sweep: dict[str, list[Any]] = {}
    for text in texts:
        key, equals, values = (part.strip() for part in text.partition("="))
        key = key.replace("-", "_")
        if not equals or not values or not all(part.isidentifier() for part in key.split(".")):
            raise DlDepthError(f"Cannot read --sweep {text!r}. Write it like --sweep width=32,64,128.")
        if key in sweep:
            raise DlDepthError(f"--sweep names {key} twice. Give all its values at once.")
        whole = parse_value(f"[{values}]")
        parts = [part.strip() for part in _COMMA.split(values) if part.strip()]
        sweep[key] = parts if are_codes(parts) else whole if isinstance(whole, list) else list(map(parse_value, parts))
    return sweep


def swept(plans: Sequence[Plan], sweep: Sweep, fixed: Collection[str] = ()) -> list[tuple[Plan, dict[str, Any]]]:
    """Each plan with its values. The last key changes fastest. `fixed` are the arguments that --arg has set."""
    lists = sweep.values() if isinstance(sweep, Mapping) else [None]
    if any(isinstance(values, str) or not isinstance(values, Collection) for values in lists):
        raise DlDepthError(f"Cannot read the sweep {sweep!r}. Give each key a list, as in {{'width': [32, 64]}}.")
    for key in sweep.keys() & set(fixed):
        raise DlDepthError(f"--sweep and --arg both set {key}. Keep one.")
    count = len(plans) * math.prod(map(len, sweep.values()))
    if sweep and not 0 < count <= MOST_COMBINATIONS:
        raise DlDepthError(
            f"This sweep has {count:,} combinations. Give it from 1 to {MOST_COMBINATIONS}, or use --candidates."
        )
    points = [dict(zip(sweep, values, strict=True)) for values in itertools.product(*sweep.values())]
    return [(at_point(plan, point) if point else plan, point) for plan in plans for point in points]


def at_point(plan: Plan, point: Mapping[str, Any]) -> Plan:
    if plan.is_saved:
        raise DlDepthError(f"{plan.name} is a saved report, which cannot be swept. Pass the model itself.")
    inputs, args = plan.inputs, dict(plan.args or {})
    for key, value in point.items():
        if has_symbol(plan.inputs, key):
            inputs = with_symbol(inputs, key, value)
        else:
            args[key] = value
    shown = " ".join([plan.name, *(f"{key}={value}" for key, value in point.items())])
    return replace(plan, inputs=inputs, args=args, label=shown, swept=tuple(point))
