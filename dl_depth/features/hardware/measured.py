"""The measured time of a pass."""

from dl_depth.support.records import Record
from dl_depth.support.units import counted, show_figure


class Latency(Record, frozen=True):
    device: str
    runs: int
    median_ms: float
    quartiles_ms: list[float]
    min_ms: float
    threads: int


def conditions(latency: Latency) -> str:
    """Returns where and how often the pass was timed, and the spread of its times."""
    threads = f", {counted(latency.threads, 'thread')}" if latency.device == "cpu" else ""
    low, high = map(show_figure, latency.quartiles_ms)
    return f"{latency.device}{threads}; median of {latency.runs}, quartiles {low} to {high} ms"
