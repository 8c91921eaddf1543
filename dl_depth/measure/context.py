"""The longest context whose cache fits in memory beside the weights."""

from dl_depth.capture.integers import PassFailed
from dl_depth.graph.shapes import is_tokens
from dl_depth.loaders.inputs import Fit, TooFewTokens
from dl_depth.loaders.loading import open_model
from dl_depth.loaders.request import Request
from dl_depth.measure.decoding import record_step
from dl_depth.results.decoding import ContextFit
from dl_depth.results.report import Report
from dl_depth.support.errors import DlDepthError
from dl_depth.train_step.search import largest_within

_LONGEST = 2**22  # tokens


def fit_context(request: Request, report: Report, budget: int, cache_bytes: int, positions: int | None) -> ContextFit:
    """Each length that is tried is recorded anew. `cache_bytes` is that of the report's own."""
    tokens = next(filter(is_tokens, report.inputs), None)
    if request.inputs_from or tokens is None:
        raise DlDepthError("--fit varies the length of the tokens, so it needs -i or a default input.")
    if not report.memory.weights_known:
        raise DlDepthError(f"The weights of {report.model} have an unknown size, so --fit cannot be judged.")
    given = tokens.shape[1]
    weights = report.memory.weight_bytes + report.memory.buffer_bytes
    most = positions - 1 if positions else _LONGEST  # the next token needs a position too
    refused: set[int] = set()

    def bytes_at(length: int) -> int:
        with open_model(request, Fit(more_tokens=length - given)) as subject:
            subject.explains_failures = False
            try:
                return weights + record_step(subject, None)[1]
            except (PassFailed, TooFewTokens):  # its table of positions has ended, or an image has no room
                refused.add(length)
                return 2 * budget + length

    if weights >= budget:
        return ContextFit(budget, 0, weights, "weights")
    known = {given: weights + cache_bytes} if given <= most else {}
    probe = min(2 * given, most)
    known[probe] = known.get(probe) or bytes_at(probe)
    if not positions and given < probe and known[given] == known[probe] <= budget:
        return ContextFit(budget, None, known[given], None)
    length, costs = largest_within(budget, bytes_at, known, most=most)
    if length == _LONGEST:
        return ContextFit(budget, None, costs[length], None)
    is_last = length == most or (length > 0 and length + 1 in refused)
    return ContextFit(budget, length, costs.get(length, weights), "positions" if is_last else "cache")
