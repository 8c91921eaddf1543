"""One more token, recorded from the model's own cached pass after a prompt has filled the cache."""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from dl_depth.engine.capture.containers import Arguments, find_tensors
from dl_depth.engine.capture.failures import PassFailed
from dl_depth.engine.capture.forward import record_call
from dl_depth.engine.capture.interception import Interceptor
from dl_depth.engine.capture.open_model import Build, OpenModel
from dl_depth.engine.capture.recorder import Recorder
from dl_depth.engine.figures.experts import find_routing
from dl_depth.engine.figures.language import CACHE_NAMES, float_bytes
from dl_depth.engine.figures.memory import weight_bytes
from dl_depth.engine.figures.traffic import costs_of
from dl_depth.engine.graph.shapes import is_tokens
from dl_depth.engine.graph.trace import Trace
from dl_depth.engine.loaders.inputs import Fit, TooFewTokens
from dl_depth.features.hardware.needs import Needs, as_held, inference_needs, needs_within
from dl_depth.features.hardware.roofline import estimates_of
from dl_depth.features.profile.plan import Plan
from dl_depth.features.profile.report import ContextFit, Decode, Report
from dl_depth.support.errors import DlDepthError
from dl_depth.support.search import largest_within

_LONGEST = 2**22  # tokens
_CACHE = re.compile(r"(?!(use|return|output)_)(\w*_)?(cache|caches|past|kv|kvs|state|states|hidden|mems)(_\w*)?")
_SWITCHES = {"use_cache": True, "use_kv_cache": True, "return_cache": True}


class _Generation(NamedTuple):
    prompt: Trace  # with logits for its last position only, if the model can leave out the others
    token: Trace
    cache_bytes: int  # between the two

    def needs(self, memory: int, capability: float | None) -> Needs:
        each = (inference_needs(trace, memory, capability) for trace in (self.prompt, self.token))
        return max(each, key=lambda needs: needs.total)


def with_decoding(report: Report, model: OpenModel, plan: Plan) -> Report:
    """`report` is that of the prompt."""

    def measure(build: Build) -> tuple[_Generation, ContextFit | None]:
        given = _generate(model, build, 0)
        if plan.fit_bytes is None:
            return given, None
        return given, _longest_context(model, plan, report, given, lambda more: _generate(model, build, more))

    what = f"The next token of {model.name}"
    given, fit = model.run(measure, what)
    model.keep_trace("decode", given.token)
    trace, roofline, forecast = find_routing(given.token).trace, None, None
    if (card := plan.card) and report.roofline:
        timed = trace
        if plan.amp != model.settings.amp:  # as with the forward pass, only the estimates are under a step's autocast
            under_amp = model.with_settings(amp=plan.amp)
            timed = find_routing(under_amp.run(lambda build: _generate(under_amp, build, 0), what).token).trace
        tokens, *cache = timed.inputs
        needs, count = given.needs(card.memory_bytes, card.capability), math.prod(timed.values[tokens].shape)
        costs = costs_of(as_held(timed, card.capability), cache)
        roofline, forecast = estimates_of(timed, card, costs=costs, needs=needs, tokens=count)
        forecast = forecast._replace(amp=plan.amp)
        reading = inference_needs(given.prompt, card.memory_bytes, card.capability)
        report = report._replace(roofline=report.roofline.needing(reading))
    cache_bytes = round(given.cache_bytes * model.loaded.cache_share)
    return report._replace(decode=Decode(trace.macs, cache_bytes, not trace.uncounted, fit, roofline, forecast))


def _generate(model: OpenModel, build: Build, more_tokens: int) -> _Generation:
    """Reads the prompt, with this many tokens added, and decodes one more."""
    module, accepted = build.module, model.parameters_of(build.module)
    switches = {name: value for name, value in _SWITCHES.items() if name in accepted}
    following: dict[str, Any] = {}

    def prompt() -> Arguments:
        given = model.make_inputs(module, model.fills, Fit(more_tokens=more_tokens))
        shortcut = {"logits_to_keep": 1} if "logits_to_keep" in accepted else {}
        return Arguments(given.args, given.kwargs | switches | shortcut)

    def record(arguments: Arguments, keep: Callable[[Any], Any] = lambda _: None) -> Trace:
        recorder = Recorder(module, model.sources)
        return record_call(model, module, arguments, Interceptor(build.runner), recorder, lambda it: keep(it) or [])[0]

    with model.prepared(build, prompt, again=True) as given:
        named = given.by_name(accepted)
        read = record(given, lambda outputs: following.update(_next_inputs(model.name, accepted, named, outputs)))
        try:
            token = record(Arguments((), following | switches))
        except PassFailed as error:
            cause = str(error).partition("\n")[0]  # the rest lists every tensor of the cache
            raise PassFailed(f"{cause}\n--decode needs room for one more token. Try a shorter input.") from error
    pairs = zip(token.input_specs[1:], token.inputs[1:], strict=True)
    return _Generation(read, token, float_bytes(token, (it for spec, it in pairs if spec.name != "encoder_outputs")))


def _next_inputs(model: str, accepted: list[str], given: dict[str, Any], outputs: Any) -> dict[str, Any]:
    """A new token and the cache, which a model returns by name or after its scores in a tuple."""
    others = [name for name in accepted if name not in given and name not in _SWITCHES]
    names = [it for it in CACHE_NAMES if it in others] or list(filter(_CACHE.fullmatch, others))
    names = others if len(others) == 1 else names
    if isinstance(outputs, Mapping):
        returned = [outputs.get(key) for key in (*names[:1], *CACHE_NAMES)]
    else:
        returned = list(outputs[:0:-1]) if isinstance(outputs, tuple | list) else []
    caches = (part for part in returned if any(it.is_floating_point() and it.numel() > 1 for it in find_tensors(part)))
    keys = (key for key in ("decoder_input_ids", "input_ids", *given) if isinstance(given.get(key), torch.Tensor))
    cache, tokens = next(caches, None), next((key for key in keys if _are_tokens(given[key])), None)
    if not names or cache is None or tokens is None:
        raise DlDepthError(
            f"{model} keeps no cache between tokens, so it has no decoding step. --decode needs a model that takes "
            "tokens and a cache or past_key_values, and returns that by name or after its scores in a tuple."
        )
    inputs = {tokens: given[tokens][..., -1:], names[0]: cache}
    if isinstance(outputs, Mapping) and "encoder_last_hidden_state" in outputs:
        from transformers.modeling_outputs import MoEModelOutput  # some models index it, and some read its attributes

        inputs["encoder_outputs"] = MoEModelOutput(last_hidden_state=outputs["encoder_last_hidden_state"])
    return inputs


def _are_tokens(tensor: torch.Tensor) -> bool:
    return tensor.dim() > 1 and tensor.dtype in (torch.int64, torch.int32)


def _longest_context(
    model: OpenModel, plan: Plan, report: Report, first: _Generation, generate: Callable[[int], _Generation]
) -> ContextFit:
    """The longest prompt that can be read, and a token decoded after it. `generate` takes the tokens to add."""
    tokens, positions = next(filter(is_tokens, report.inputs), None), model.loaded.positions
    if plan.inputs_from or tokens is None:
        raise DlDepthError("--fit varies the length of the tokens, so it needs -i or a default input.")
    if not report.memory.weights_known:
        raise DlDepthError(f"The weights of {report.model} have an unknown size, so --fit cannot be judged.")
    budget, capability, given = plan.fit_bytes or 0, model.capability, tokens.shape[1]
    weights = weight_bytes(as_held(first.token, capability)) + first.prompt.buffer_bytes
    most = positions - 1 if positions else _LONGEST  # the next token needs a position too
    found = {given: (first.needs(budget, capability), first.cache_bytes)}

    def needed(length: int) -> int:
        try:
            own = generate(length - given)
        except (PassFailed, TooFewTokens):  # its table of positions has ended, or an image has no room
            return 2 * budget + length if length > given else 0
        found[length] = own.needs(budget, capability), own.cache_bytes
        return found[length][0].total

    if not needs_within(budget, weights, weights).fits:
        return ContextFit(budget, 0, weights, "weights", given=found[given][0])
    length, _ = largest_within(budget, needed, {given: found[given][0].total} if given <= most else {}, most=most)
    if length not in found:
        return ContextFit(budget, 0, weights, "cache", given=found[given][0])
    needs, cache = found[length]
    limit = None if length == _LONGEST else "cache" if length + 1 in found and length < most else "positions"
    return ContextFit(budget, length if limit else None, weights + cache, limit, needs, found[given][0])
