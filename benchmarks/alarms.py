"""Runs shapecheck on the models of four libraries, and prints each mistake that it reports and each crash.

    python benchmarks/alarms.py [torchvision] [timm] [transformers] [diffusers] [--half 0|1] [--only WORD ...] [--notes]

The models are those of sweep.py. An alarm counts as false unless it is in `CONFIRMED`. The run fails if a model
crashes, or if more than 1% get a false alarm. A checksum of its name puts each model in one half, so that rules can be
developed on one half and measured on the other.
"""

import argparse
import importlib
import multiprocessing
import sys
import time
import zlib
from collections import Counter
from pathlib import Path

import sweep

import dl_depth

SUITES = {
    "torchvision": sweep.torchvision_models,
    "timm": sweep.timm_models,
    "transformers": sweep.transformers_models,
    "diffusers": sweep.diffusers_models,
}
# The libraries' real mistakes, by model and kind, each with how it was confirmed.
CONFIRMED = {
    (
        "AutoencoderTiny",
        "no_gradient",
    ): "Its forward rounds the latents to bytes. After a plain backward pass, no weight of the encoder has a gradient.",
}
MOST_FALSE = 0.01


def name_of(case):
    """Returns the model's name without its library or folder."""
    arguments = (case.options or {}).get("args")
    return arguments["name"] if arguments else Path(case.model.partition(":")[2]).name


def check(case, shows_notes):
    """Prints what shapecheck says of one model, and returns the tallies that it counts towards."""
    name = name_of(case)
    try:
        found = dl_depth.shapecheck(case.model, **(case.options or {}))
    except Exception as error:
        print(f"CRASH {name}: {type(error).__name__}: {' '.join(str(error).splitlines()[:2])}", flush=True)
        return {"crashed"}
    tallies = set()
    alarms = [(mistake.kind, mistake.module, mistake.source, mistake.evidence) for mistake in found.mistakes]
    alarms += [(problem.kind, problem.module, problem.source, problem.message) for problem in found.problems]
    for kind, module, source, evidence in alarms:
        reason = CONFIRMED.get((name, kind))
        tallies.add("with a real mistake" if reason else "with a false alarm")
        print(f"{'confirmed' if reason else 'FALSE'} {name}: {kind} in {module or '.'} ({source}). {evidence}")
        if reason:
            print(f"    {reason}")
    for note in found.notes:
        if "not checked" in note:
            tallies.add("partly checked")
            if shows_notes:
                print(f"note {name}: {note}")
    sys.stdout.flush()
    return tallies


def check_apart(case, shows_notes):
    """Checks a model in a fork of this process, so that none can affect the next."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=lambda: sender.send(check(case, shows_notes)))
    process.start()
    process.join()
    if not receiver.poll():
        print(f"CRASH {name_of(case)}: its process ended with {process.exitcode}", flush=True)
        return {"crashed"}
    return receiver.recv()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suites", nargs="*", help=", ".join(SUITES))
    parser.add_argument("--half", type=int, choices=(0, 1))
    parser.add_argument("--only", nargs="+", default=[""], help="the models whose names hold one of these words")
    parser.add_argument("--notes", action="store_true", help="also print what was not checked")
    options = parser.parse_args()
    dl_depth.shapecheck("torch.nn:ReLU", "1x4")  # so that no fork has to import what a check needs
    total = Counter()
    for suite in options.suites or SUITES:
        importlib.import_module(suite)
        start, tally = time.perf_counter(), Counter(models=0)
        for case in SUITES[suite]():
            name = name_of(case)
            is_in_half = options.half in (None, zlib.crc32(name.encode()) % 2)
            if is_in_half and any(word in name for word in options.only):
                tally.update(["models", *check_apart(case, options.notes)])
        counts = ", ".join(f"{count} {words}" for words, count in tally.items())
        print(f"{suite}: {counts}, in {time.perf_counter() - start:.0f} s", flush=True)
        total += tally
    return 1 if total["crashed"] or total["with a false alarm"] > MOST_FALSE * total["models"] else 0


if __name__ == "__main__":
    sys.exit(main())
