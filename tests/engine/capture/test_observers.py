"""A pass is given its settings and observers, and leaves the open model as it was."""

import pytest
import torch
from torch import nn

from dl_depth.engine.capture.failures import TooFewSamples
from dl_depth.engine.capture.forward import autocast_trace, forward_trace
from dl_depth.engine.capture.interception import Interceptor
from dl_depth.engine.capture.observers import Observer
from dl_depth.engine.capture.request import ModelRequest, PassSettings
from dl_depth.engine.capture.skipping.runners import RealRunner
from dl_depth.engine.loaders.loading import open_model


class Log(Observer):
    def __init__(self):
        self.events = []

    def before_operator(self, call, recorder):
        self.events.append(f"before {call.name}")

    def after_operator(self, call, recorder, result):
        self.events.append(f"after {call.name}")

    def on_failure(self, call, recorder, error):
        self.events.append(f"failed {call.name}")


def test_an_observer_hears_of_each_operator_and_each_failure():
    log = Log()
    matrix = torch.ones(2, 3)
    with Interceptor(RealRunner(matrix.device), [log]).intercepting():
        matrix.relu()
        with pytest.raises(RuntimeError):
            matrix.mm(matrix)
    assert log.events == ["before relu", "after relu", "before mm", "failed mm"]


def test_a_pass_under_other_settings_leaves_the_model_as_it_was():
    with open_model(ModelRequest(nn.Linear(4, 2), ["1x4"])) as model:
        plain = forward_trace(model)
        cast = autocast_trace(model, "bfloat16")
        assert cast.values[cast.outputs[0]].dtype == "bfloat16"
        assert model.settings == PassSettings()
        assert model.traces["forward"] is plain


def test_a_norm_that_trains_on_one_sample_raises_its_own_error():
    with (
        open_model(ModelRequest(nn.Identity(), ["1x4"])) as model,
        pytest.raises(TooFewSamples),
        model.wrap_user_errors("Training"),
    ):
        nn.BatchNorm1d(4)(torch.ones(1, 4))
