"""Words whether a run fits on a card."""

from dl_depth.features.hardware.needs import Needs
from dl_depth.output.document import Text, Tone
from dl_depth.support.units import show_bytes, show_count


def verdict(needs: Needs, *, of: str = "") -> Text:
    """Returns whether the run fits, with both figures. `of` names the run.

    >>> verdict(Needs(8 * 10**9, 7 * 10**9, context_bytes=5 * 10**8)).text
    'yes, but tight: it needs 7.5 GB of 8.0 GB'
    """
    tone: Tone
    if not needs.fits:
        answer = "no, narrowly" if needs.is_tight else "no"
        tone = "bad"
    elif needs.is_tight:
        answer, tone = "yes, but tight", "warning"
    else:
        answer, tone = "yes", "good"
    needed = show_bytes(needs.total)
    available = show_bytes(needs.memory_bytes)
    if needed == available and not needs.fits:
        needed, available = told_apart(needs.total, needs.memory_bytes)
    return Text(f"{answer}: {of or 'it'} needs {needed} of {available}", tone)


def parts(needs: Needs) -> str:
    """Returns what the needed memory is made of, in one line, without parts under a thousandth of it."""
    sizes = {
        "tensors": needs.tensor_bytes,
        "allocator": needs.slack_bytes,
        "workspace": needs.workspace_bytes,
        "context": needs.context_bytes,
    }
    return ", ".join(f"{show_bytes(nbytes)} {name}" for name, nbytes in sizes.items() if 1000 * nbytes > needs.total)


def told_apart(first: int, second: int) -> list[str]:
    """Returns two sizes in bytes, with as many digits as it takes to show that they differ.

    >>> told_apart(7_999_386_184, 8_003_618_568), told_apart(900, 1200)
    (['7.999 GB', '8.004 GB'], ['900 B', '1.20 kB'])
    """
    digits = next((digits for digits in range(2, 9) if show_count(first, digits) != show_count(second, digits)), 9)
    return [show_count(size, digits).replace(" K", " k") + ("B" if size >= 1000 else " B") for size in (first, second)]
