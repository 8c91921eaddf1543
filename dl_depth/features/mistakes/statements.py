"""Tells from the bytecode of the model's own code what it does with the result of the call that is running."""

import dis
import functools
import sys
from types import CodeType, FrameType

from dl_depth.support.ownership import OUR_FOLDER, TORCH_FOLDER


def next_instructions(*, through_torch: bool = True) -> tuple[str, ...]:
    """Returns the two instructions that the model's code runs once its present call of torch has returned.

    Without `through_torch`, the caller may be torch's own Python code.
    """
    skipped = (OUR_FOLDER, TORCH_FOLDER) if through_torch else OUR_FOLDER
    caller: FrameType | None = sys._getframe()
    while caller and caller.f_code.co_filename.startswith(skipped):
        caller = caller.f_back
    return _instructions_after(caller.f_code, caller.f_lasti) if caller else ()


def drops_result(following: tuple[str, ...]) -> bool:
    """Whether the call before these instructions is a statement of its own."""
    return following[:1] == ("POP_TOP",)


@functools.lru_cache(maxsize=4096)
def _instructions_after(code: CodeType, offset: int) -> tuple[str, ...]:
    """Returns the names of the two instructions that follow the one at this offset."""
    names = (dis.opname[opcode] for opcode in code.co_code[offset + 2 : offset + 64 : 2])
    return tuple(name for name in names if name not in ("CACHE", "EXTENDED_ARG", "CALL"))[:2]
