"""Times several models in turns."""

import ast
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from dl_depth.loaders.request import Request
from dl_depth.results.report import Report
from dl_depth.support.errors import DlDepthError
from dl_depth.support.units import show_bytes


def _runnable(report: Report, request: Request) -> Request:
    """Training results hold no model, and a file never runs code. But a built-in's name is enough to build it again."""
    from dl_depth.loaders.catalog import builtin_files

    if not request.is_saved:
        return request
    with suppress(ValueError, SyntaxError):
        if report.training and report.model in builtin_files():
            args = {name: ast.literal_eval(text) for name, text in report.args.items()}
            return Request(report.model, list(map(str, report.inputs)), args, request.device)
    raise DlDepthError(
        f"{report.model} is saved, so it cannot be timed. Pass the model itself; for one that was trained, pass it "
        "beside its results, under the same name."
    )


def with_latencies(reports: Sequence[Report], requests: Sequence[Request], threads: int | None = None) -> list[Report]:
    """A model that is given beside its own training results makes one row with them."""
    from dl_depth.capture import devices, isolation
    from dl_depth.capture.execution import bytes_to_run
    from dl_depth.capture.forward import capture
    from dl_depth.loaders.loading import open_model
    from dl_depth.measure.latency import in_turns, timed_pass

    rows = _joined(reports, requests)
    device = devices.parse_device(next((request.device for request in requests if request.device), "cpu"))
    passes, needed = [], 0
    with isolation.sandbox(device):
        for report, request in rows:
            with open_model(_runnable(report, request)) as subject:
                graph = capture(subject)
                needed += bytes_to_run(graph)
                if needed > devices.memory_budget(device):
                    raise DlDepthError(
                        f"--latency holds all the models at once, which takes more than the "
                        f"{show_bytes(devices.memory_budget(device))} that may be used on {device}. Compare fewer."
                    )
                passes.append(timed_pass(subject, graph, device, threads))
        latencies = in_turns(passes, device, threads) if passes else []
    return [replace(report, latency=latency) for (report, _), latency in zip(rows, latencies, strict=True)]


def _joined(reports: Sequence[Report], requests: Sequence[Request]) -> list[tuple[Report, Request]]:
    rows = list(zip(reports, requests, strict=True))

    def identity(report: Report) -> tuple[object, ...]:
        return report.model, report.params.total, report.macs.total

    live = {identity(report): request for report, request in rows if not request.is_saved}
    trained = {identity(report) for report, _ in rows if report.training}
    return [
        (report, live.get(identity(report), request) if report.training else request)
        for report, request in rows
        if report.training or identity(report) not in trained
    ]
