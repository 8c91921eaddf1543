"""The columns that `compare` can show, and those that a plan implies."""

from dataclasses import replace

from dl_depth.plans.plan import Plan
from dl_depth.results.metrics import METRICS
from dl_depth.support.errors import DlDepthError, did_you_mean, listed
from dl_depth.support.files import fold_name


def known(text: str, verb: str) -> str:
    """`verb` is "show" or "sort by"."""
    names = [*METRICS, "accuracy", *["name"] * (verb != "show")]
    if (name := fold_name(text)) not in names:
        raise DlDepthError(f"Cannot {verb} {text!r}.{did_you_mean(name, names, 2)} Use {listed(names, 'or', 30)}.")
    return name


def unshown(plan: Plan, columns: list[str]) -> list[str]:
    """The columns of each pass that was asked for by its own option, unless one of them is chosen."""
    chosen = [METRICS[name] for name in columns if name in METRICS]
    passes = replace(plan, metrics=(), fail_on=None).passes - {metric.needs for metric in chosen}
    wanted = [it for it in METRICS.values() if it.needs in passes and (plan.card or not it.needs_card)]
    wanted += [METRICS["forecast"]] if plan.card and not any(metric.needs_card for metric in chosen) else []
    return [metric.name for metric in wanted]
