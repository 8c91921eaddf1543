"""The result of `train`."""

from dl_depth.features.profile.protocol import Protocol
from dl_depth.features.profile.report import Report
from dl_depth.output.result import Result
from dl_depth.support.records import Record


class DataSummary(Record, frozen=True):
    classes: int
    train_images: int
    test_images: int
    digest: str  # of the pixels and labels


class TrainingResults(Result, frozen=True, kw_only=True):
    """Each model is a profile with its `training` filled in."""

    protocol: Protocol
    data: DataSummary
    models: list[Report]

    view = "dl_depth.features.training.view"
