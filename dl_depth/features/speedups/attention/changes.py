"""The changes that fuse attention: `need_weights=False` for torch's own, and the fused call for any other."""

import ast
import copy
import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from dl_depth.engine.capture.patches import patched
from dl_depth.engine.capture.sources import SourceFinder
from dl_depth.features.speedups.attention.fusing import Fusing
from dl_depth.features.speedups.attention.scores import Attention
from dl_depth.features.speedups.attention.sites import (
    FUSED_KIND,
    FUSED_TITLE,
    Site,
    lines_that_need_scores,
    withheld_attention,
)
from dl_depth.features.speedups.attention.weight_reads import NEVER, when_weights_are_read
from dl_depth.features.speedups.attention.wording import Wording, wording_of
from dl_depth.features.speedups.change import Apply, Change, NoCode
from dl_depth.features.speedups.recording import Recordings
from dl_depth.features.speedups.result import Withheld
from dl_depth.features.speedups.statements import Place, lines_of, running_place, statement_at
from dl_depth.features.speedups.trial.pasting import Edit
from dl_depth.features.speedups.trial.trying import tried
from dl_depth.support.errors import DlDepthError

_STOCK_ATTENTION = ("torch.nn.MultiheadAttention.forward", "torch.nn.functional.multi_head_attention_forward")
_FLAG = "need_weights"


def attention_changes(sites: list[Site], recordings: Recordings) -> Iterator[Change]:
    """Yields a change for each site at which code to paste has passed its trial."""
    return (advice for advice in attention_advice(sites, recordings) if isinstance(advice, Change))


def attention_advice(sites: list[Site], recordings: Recordings) -> Iterator[Change | Withheld]:
    """Yields for each site its change, or why it gets none."""
    training = recordings.in_training if sites else None
    needed_in_training = lines_that_need_scores(training) if training else set()
    for site in sites:
        try:
            if recordings.takes_derivative:
                raise NoCode("the model takes a derivative, and a fused kernel has no second one")
            if site.source in needed_in_training:
                raise NoCode("training uses its weights again")
            yield _fused_by_hand(site, recordings) or _without_weights(site, recordings)
        except NoCode as refusal:
            yield withheld_attention(site.source, str(refusal))


def _fused_by_hand(site: Site, recordings: Recordings) -> Change | None:
    """Returns the change that replaces attention by hand, or None if the products at this line are torch's own."""
    wordings: list[Wording] = []

    def describe(attention: Attention) -> None:
        wordings.append(wording_of(attention, may_be_causal=site.may_be_causal))

    try:
        _record_both_modes(recordings, lambda _: Fusing(recordings.model.sources, site.source, describe))
        if len({wording.is_causal for wording in wordings}) > 1:
            raise NoCode("its mask is causal in only some calls")
    except NoCode:
        if site.may_be_causal:  # the mask may also have been too large to read
            return _fused_by_hand(site._replace(may_be_causal=False), recordings)
        raise
    if not wordings:
        return None
    # The longest has the steps that other calls skip. The trial shows whether it serves those calls too.
    code, notes, lines, _, swaps = max(wordings, key=lambda wording: len(wording.code))
    trace, apply, more = tried(Edit(site.source, code, tuple(lines), tuple(swaps)), recordings)
    return Change(FUSED_KIND, FUSED_TITLE, site.modules, site.source, code, trace, notes + more, lines, apply)


def _record_both_modes(recordings: Recordings, apply: Apply) -> None:
    """Runs the model with a change in eval mode and, if it runs so, in training. It raises `NoCode` if one fails."""
    try:
        for training in (False, True) if recordings.in_training else (False,):
            recordings.record(apply, training=training)
    except NoCode:
        raise
    except DlDepthError as error:
        raise NoCode("the model fails without the weights") from error


def _without_weights(site: Site, recordings: Recordings) -> Change:
    """Returns the change that stops torch's attention from making weights."""
    sources = recordings.model.sources
    calls: list[ast.Call | None] = []
    flags: set[str | None] = set()

    def note_call() -> None:
        place = running_place(site.source)
        calls.append(_call_at(place) if place else None)
        flags.add(_flag_at(place))

    _record_both_modes(recordings, lambda _: _needing_no_weights(sources, site.source, note_call))
    if len(set(calls)) != 1:
        raise NoCode("the line has no single call to change")
    flag = flags.pop()
    if flag is None or flags:
        raise NoCode("other calls may read its weights")
    code, lines = _call_with_flag(site.source, calls[0], flag)
    trace, apply, more = tried(Edit(site.source, code, tuple(lines)), recordings)
    notes = ["Nothing reads the weights that it returns. They become None."]
    if flag != NEVER:
        notes = ["Only the calls that read the weights then make them."]
    notes += more
    return Change("need_weights", "Skip attention weights", site.modules, site.source, code, trace, notes, lines, apply)


def _call_at(place: Place) -> ast.Call | None:
    """Returns the running call. Before Python 3.11, that is known only if its statement has no other."""
    code = place.operation or place.file.statement_at(place.line)
    if isinstance(code, ast.Call) or code is None:
        return code
    calls = [node for node in ast.walk(code) if isinstance(node, ast.Call)]
    return calls[0] if len(calls) == 1 else None


def _flag_at(place: Place | None) -> str | None:
    """Returns the flag's code, if some is right for every call of this line and is false in the running one."""
    call = _call_at(place) if place else None
    if place is None or call is None or any(keyword.arg is None for keyword in call.keywords):
        return None  # keywords that are unpacked may have the flag already
    flag = when_weights_are_read(place.file, call)
    if flag is None or flag == NEVER:
        return flag
    given = [*call.args[4:5], *(keyword.value for keyword in call.keywords if keyword.arg == _FLAG)]
    if not all(isinstance(code, ast.Constant) for code in given):
        return None  # the caller decides already
    return flag if place.holds(flag) is False else None


def _needing_no_weights(
    sources: SourceFinder, source: str, on_call: Callable[[], None]
) -> AbstractContextManager[object]:
    """Returns a context in which torch's attention gets `need_weights=False` when it is called from this line."""

    def wrap(attend: Callable[..., Any]) -> Callable[..., Any]:
        signature = inspect.signature(attend)

        @functools.wraps(attend)
        def attend_without_weights(*args: Any, **kwargs: Any) -> Any:
            if sources.current() != source:
                return attend(*args, **kwargs)
            on_call()
            bound = signature.bind(*args, **kwargs)
            bound.arguments[_FLAG] = False
            return attend(*bound.args, **bound.kwargs)

        return attend_without_weights

    return patched(dict.fromkeys(_STOCK_ATTENTION, wrap))


def _call_with_flag(source: str, call: ast.Call | None, flag: str) -> tuple[str, list[int]]:
    """Returns the user's statement with the flag in its call, and that statement's lines."""
    file, statement = statement_at(source)
    is_simple = isinstance(statement, ast.Assign | ast.AugAssign | ast.Return | ast.Expr)
    if not (statement and is_simple and isinstance(call, ast.Call) and statement in file.around(call)):
        raise NoCode(f"`{_FLAG}={flag}` would go into a compound statement")
    # The flag may be among arguments that are unpacked, or given by position.
    if len(call.args) > 4 or any(isinstance(each, ast.Starred) for each in call.args) or not call.args + call.keywords:
        raise NoCode(f"`{_FLAG}` may be among the arguments already")
    keywords = [keyword for keyword in call.keywords if keyword.arg != _FLAG]
    flagged = ast.Call(call.func, call.args, [*keywords, ast.keyword(_FLAG, ast.parse(flag, mode="eval").body)])
    return ast.unparse(copy.deepcopy(statement, {id(call): flagged})), list(lines_of(statement))
