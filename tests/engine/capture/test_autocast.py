"""Holds autocast to CUDA's own, which runs without a GPU on fake tensors."""

import itertools
import re
from contextlib import contextmanager, nullcontext

import pytest
import torch
import torch.nn.functional as F
import torchvision
from differential import as_if_large
from nets import Net
from operator_list import all_operators
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import dl_depth
from dl_depth.engine.capture import autocast, isolation

KEY = torch._C.DispatchKey
HALVES = [torch.bfloat16, torch.float16]
# The first three are judged by their results, below. cuDNN's RNN needs a GPU, and older releases have named axes.
LEFT_OUT = r"::fft_|::stft|d\.padding|_cudnn_rnn|[nN]ame"
PLAIN_VALUES = {"int": 1, "float": 1.0, "number": 2, "bool": False, "str": "fro", "List[int]": [1]}


@torch.library.custom_op("dldepth_tests::cast_on_cuda", mutates_args=(), schema="(Tensor x, Tensor[] y) -> Tensor[]")
def cast_on_cuda(x, y):
    return [x.clone()]


if hasattr(torch.library, "register_autocast"):
    torch.library.register_autocast("dldepth_tests::cast_on_cuda", "cuda", torch.float32)


@contextmanager
def on_cuda(dtype):
    with FakeTensorMode(), isolation.global_state_restored():
        torch.set_autocast_enabled("cuda", True)  # `torch.autocast` would look for a GPU
        torch.set_autocast_dtype("cuda", dtype)
        yield


@contextmanager
def as_we_cast(dtype):
    with autocast.as_on_cuda(), autocast.amp_block(torch.device("cpu"), str(dtype).removeprefix("torch.")):
        yield


class Reached(Exception):
    pass


class StopAtOperator(TorchDispatchMode):
    """Lets casts through, and raises with the first other operator and the dtypes that it is given."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket in (torch.ops.aten.to, torch.ops.aten._to_copy, torch.ops.prim.device):
            return func(*args, **kwargs or {})
        dtypes = [getattr(item, "dtype", item) for item in tree_leaves((args, kwargs))]
        raise Reached(func, [dtype for dtype in dtypes if isinstance(dtype, torch.dtype)])


def what_arrives(func, dtypes, device, result_dtype):
    """Returns what the operator gets once autocast is done. Sizes do not matter, since it never runs."""
    dtypes, arguments = itertools.cycle(dtypes), {}
    for argument in func._schema.arguments:
        kind = str(argument.type)
        if "Tensor" in kind:
            tensors = [torch.empty(1, dtype=next(dtypes), device=device) for _ in range(2 if "List" in kind else 1)]
            arguments[argument.name] = tensors if "List" in kind else tensors[0]
        elif argument.name == "dtype":
            arguments["dtype"] = result_dtype
        elif not argument.has_default_value():
            arguments[argument.name] = None if kind.startswith("Optional") else PLAIN_VALUES[kind]
    autograd = torch._C.DispatchKeySet(KEY.AutogradFunctionality).add(KEY.AutogradOther)  # which would split composites
    try:
        with torch._C._ExcludeDispatchKeyGuard(autograd), StopAtOperator():
            func(**arguments)
    except Reached as reached:
        return reached.args
    except (RuntimeError, dl_depth.DlDepthError):
        return "refused"


def is_cast_by_either(func):
    keys = (KEY.AutocastCPU, KEY.AutocastCUDA)
    return any(torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), key) for key in keys)


@pytest.mark.parametrize("half", HALVES)
def test_every_operator_gets_what_it_gets_on_cuda(half):
    operators = [func for func in all_operators() if is_cast_by_either(func) and not re.search(LEFT_OUT, func.name())]
    other_half = HALVES[1 - HALVES.index(half)]
    mixes = [[half], [torch.float32], [half, torch.float32], [torch.float64, half], [torch.int64, half], [other_half]]
    cases = [(func, dtypes, None) for func in operators for dtypes in mixes]
    cases += [(func, [half], half) for func in operators if "dtype" in str(func._schema)]
    with on_cuda(half):
        expected = [what_arrives(func, dtypes, "cuda", result) for func, dtypes, result in cases]
    with as_we_cast(half):
        ours = [what_arrives(func, dtypes, "cpu", result) for func, dtypes, result in cases]
    assert len(operators) > 180 and torch.ops.torchvision.deform_conv2d.default in operators
    assert [row for row in zip(cases, ours, expected, strict=True) if row[1] != row[2]] == []


def boxes(x):
    return x.new_ones(1, 5, dtype=torch.float32)


def weights(x, *shape):
    return x.new_ones(shape, dtype=torch.float32)


# Each takes 2x4x4x4 in 16 bits.
CASES = {
    "softmax": lambda x: x.softmax(-1),
    "softmax with a dtype": lambda x: x.softmax(-1, x.dtype),
    "mean": lambda x: x.mean(),
    "norm": lambda x: torch.ops.aten.norm.Scalar(x),
    "layer_norm": lambda x: F.layer_norm(x, [4]),
    "power": lambda x: x**2,
    "matmul": lambda x: x.float() @ x,
    "einsum": lambda x: torch.einsum("abcd,abcd->ab", x.float(), x.float()),
    "same padding": lambda x: F.conv2d(x.float(), weights(x, 4, 4, 3, 3), padding="same"),
    "cat": lambda x: torch.cat([x, x.float()]),
    "interpolate": lambda x: F.interpolate(x, scale_factor=2),
    "reflect": lambda x: F.pad(x, (1, 1, 1, 1), "reflect"),
    "grid_sample": lambda x: F.grid_sample(x, x.narrow(3, 0, 2), align_corners=False),
    "grid_sample, mixed": lambda x: F.grid_sample(x, x.narrow(3, 0, 2).float(), align_corners=False),
    "avg_pool3d": lambda x: F.avg_pool3d(x, 2),
    "adaptive_avg_pool3d": lambda x: F.adaptive_avg_pool3d(x, 2),
    "max_pool3d": lambda x: F.max_pool3d(x, 2),
    "max_unpool2d": lambda x: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2),
    "fractional_max_pool2d": lambda x: F.fractional_max_pool2d(x, 2, 2),
    "cross_entropy": lambda x: F.cross_entropy(x, x.new_zeros(2, 4, 4, dtype=torch.int64)),
    "deform_conv2d": lambda x: torchvision.ops.deform_conv2d(x, x.narrow(1, 0, 2), weights(x, 4, 4, 1, 1)),
    "roi_align": lambda x: torch.ops.torchvision.roi_align(x, boxes(x), 1.0, 2, 2, -1, False),
    "roi_pool": lambda x: torchvision.ops.roi_pool(x, boxes(x), 2),
}


@pytest.mark.parametrize("half", HALVES)
@pytest.mark.parametrize("name", CASES)
def test_results_have_cudas_dtype_in_a_pass_and_a_step(name, half):
    if "grid_sample" in name and not torch.backends.cuda.is_built():
        pytest.skip("its fake kernel needs a CUDA build of torch")
    with on_cuda(half):
        expected = CASES[name](torch.ones(2, 4, 4, 4, dtype=half, device="cuda")).dtype
    seen = set()

    def forward(model, x):
        result = CASES[name](model.layer(x))
        if torch.is_autocast_enabled("cpu"):
            seen.add(result.dtype)
            assert result.isfinite().all()  # so a skipped operator runs after all
        return result

    amp = str(half).removeprefix("torch.")
    for route in (nullcontext, as_if_large):
        with route():
            dl_depth.profile(Net(forward, layer=nn.Linear(4, 4)), "2x4x4x4", amp=amp, train_step=True, hardware="h100")
    assert seen == {expected}


def test_fourier_transforms_stay_in_float32():
    with as_we_cast(torch.bfloat16):
        assert torch.fft.rfft(torch.ones(8, dtype=torch.bfloat16)).dtype == torch.complex64


def test_linear_algebra_refuses_16_bits_as_on_cuda():
    with on_cuda(torch.float16), pytest.raises(RuntimeError, match="Low precision"):
        torch.linalg.inv(torch.ones(2, 2, dtype=torch.float16, device="cuda"))
    with as_we_cast(torch.float16), pytest.raises(RuntimeError, match="Low precision"):
        torch.linalg.inv(torch.eye(2, dtype=torch.float16))


def test_a_pool_that_the_cpu_lacks_in_16_bits_runs_with_dtype():
    model = nn.Sequential(nn.Conv3d(2, 4, 1), nn.AvgPool3d(2))
    assert dl_depth.profile(model, "2x2x4x4x4", dtype="float16", train_step=True).macs.total == 2 * 64 * 2 * 4


class CountCasts(TorchDispatchMode):
    casts = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.casts += func is torch.ops.aten._to_copy.default
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("kind", ["weight", "frozen", "view", "computed"])
@pytest.mark.parametrize("cache_enabled", [False, True])
def test_weights_are_cast_as_often_as_torch_casts_them(kind, cache_enabled):
    weight, x = torch.ones(2, 2, requires_grad=kind != "frozen"), torch.ones(2, 2, dtype=torch.bfloat16)
    operand = {"view": weight.t(), "computed": weight + 1}.get(kind, weight)

    def count():
        with CountCasts() as counter:
            for _ in range(2):
                with torch.autocast("cpu", cache_enabled=cache_enabled):
                    F.linear(F.linear(x, operand), operand)
        return counter.casts

    expected = count()
    with autocast.as_on_cuda():
        assert count() == expected


def test_a_loop_over_a_cell_casts_its_weights_once():
    cell, x = nn.GRUCell(4, 4), torch.ones(1, 4, dtype=torch.bfloat16)
    with as_we_cast(torch.bfloat16), CountCasts() as counter:
        cell(x, cell(x, cell(x)))
    assert counter.casts == 4


def test_the_cpu_gets_its_own_autocast_back():
    with as_we_cast(torch.bfloat16):
        pass
    x = torch.ones(1, 2, 2, 2, dtype=torch.bfloat16)
    with torch.autocast("cpu", torch.bfloat16):
        assert (x.softmax(0).dtype, F.avg_pool3d(x, 2).dtype) == (torch.bfloat16, torch.float32)


@pytest.mark.parametrize("options", [[], ["--no-train-step", "--hardware", "h100"]], ids=["step", "inference"])
def test_binary_cross_entropy_is_refused_with_its_line(cli, refused, write, options):
    write(
        "net.py",
        """
        import torch
        from torch import nn

        class Net(nn.Linear):
            def __init__(self, is_guarded=False):
                super().__init__(4, 1)
                self.is_guarded = is_guarded

            def forward(self, x):
                scores = super().forward(x).sigmoid().float()
                with torch.autocast("cuda", enabled=not self.is_guarded and torch.is_autocast_enabled()):
                    return nn.BCELoss()(scores, torch.ones_like(scores))
        """,
    )
    command = ["profile", "net.py:Net", "-i", "2x4", "--amp", "float16", *options]
    message = refused(*command)
    assert "refuses binary_cross_entropy at net.py:12" in message and "BCEWithLogitsLoss" in message
    assert cli(*command, "--arg", "is_guarded=True").code == 0


def test_a_refused_loss_is_not_dodged_by_leaving_out_the_labels():
    class Classifier(nn.Linear):
        def forward(self, x, labels=None):
            scores = super().forward(x).sigmoid()
            return scores if labels is None else F.binary_cross_entropy(scores, torch.ones_like(scores))

    with pytest.raises(dl_depth.DlDepthError, match="refuses binary_cross_entropy"):
        dl_depth.profile(Classifier(4, 2), "2x4", amp="bfloat16", train_step=True)


def test_a_block_that_is_written_for_the_cpu_refuses_nothing():
    class Scored(nn.Linear):
        def forward(self, x):
            with torch.autocast("cpu"):
                scores = super().forward(x).sigmoid()
                return torch.nn.functional.binary_cross_entropy(scores, torch.ones_like(scores))

    Scored(4, 2)(torch.ones(3, 4)).backward()
    assert dl_depth.profile(Scored(4, 2), ["3x4"], train_step=True).train_step.macs.forward == 3 * 4 * 2
