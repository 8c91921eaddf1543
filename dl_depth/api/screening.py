"""screen()."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from dl_depth.api.profiling import Args, Inputs, Model
from dl_depth.features.comparing.screening.job import Job
from dl_depth.features.comparing.screening.result import Row
from dl_depth.features.comparing.screening.workers import Task, rows_from_workers
from dl_depth.support.arguments import one_or_many


def screen(
    model: Model,
    candidates: Iterable[Mapping[str, Any]],
    inputs: Inputs = None,
    args: Args = None,
    device: str | None = None,
    *,
    keep: Sequence[str] = (),
    columns: Sequence[str] = (),
    jobs: int = 1,
    **options: Any,
) -> Iterator[Row]:
    """Yields a row of metrics for each candidate, which gives values to arguments or to symbols in input shapes.

    Rows that `keep` drops, and those that fail, come too, and say so. With several `jobs`, they come as they finish.
    `options` are the others of `dldepth compare`, such as `hardware="h100"`.
    """
    job = Job(model, inputs, args, device, one_or_many(keep), one_or_many(columns), None, options)
    job.check_jobs(jobs)

    def tasks() -> Iterator[Task]:
        for index, candidate in enumerate(candidates):
            job.check_candidate(candidate)
            yield index, candidate

    if jobs == 1:
        return (job.profile(index, candidate) for index, candidate in tasks())
    return rows_from_workers(job, tasks(), jobs)
