"""Scores four counters on the models in tests/counting_cases.py, whose MACs are known by arithmetic.

    python benchmarks/accuracy.py

The others are not marked down for counting norms, pooling or biases, which is a matter of convention.
"""

import sys
import warnings
from pathlib import Path

import torch
from torch.utils.flop_counter import FlopCounterMode

import dl_depth
from dl_depth.engine.graph.shapes import parse_shape

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from counting_cases import CASES

TOOLS = ("dldepth", "fvcore", "torchinfo", "FlopCounterMode")


def counts(build, shape):
    """Each tool's MACs, or None where it crashes."""
    report = dl_depth.profile(build(), [shape], verify=True)
    found = {"dldepth": report.macs.total}
    for opinion in (opinion for opinion in report.verification if opinion.metric == "macs"):
        by_convention = sum(step.amount for step in opinion.differences if step.reason.startswith("adds"))
        found[opinion.tool] = None if opinion.theirs is None else opinion.theirs - by_convention
    try:
        model, x = build().eval(), torch.randn(parse_shape(shape), dtype=getattr(torch, report.inputs[0].dtype))
        with FlopCounterMode(display=False) as counter:
            model(x)
        found["FlopCounterMode"] = counter.get_total_flops() // 2
    except Exception:
        found["FlopCounterMode"] = None
    return found


def main():
    warnings.simplefilter("ignore")
    print(f"| Model | {' | '.join(TOOLS)} |\n| --- |{' ---: |' * len(TOOLS)}")
    exact = dict.fromkeys(TOOLS, 0)
    for name, (build, shape, macs) in CASES.items():
        found = counts(build, shape)
        exact = {tool: exact[tool] + (found[tool] == macs) for tool in TOOLS}
        cells = [
            "exact" if found[tool] == macs else "fails" if found[tool] is None else f"{found[tool] / max(macs, 1):.0%}"
            for tool in TOOLS
        ]
        if set(cells) != {"exact"}:
            print(f"| {name} | {' | '.join(cells)} |")
    print(f"| **Exact, of {len(CASES)}** | {' | '.join(f'**{exact[tool]}**' for tool in TOOLS)} |")


if __name__ == "__main__":
    main()
