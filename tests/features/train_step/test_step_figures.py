"""MACs by arithmetic, and memory against real steps on the CPU."""

import copy

import pytest
import real_fsdp
import real_steps
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import dl_depth


def step_of(model, *inputs, **options):
    return dl_depth.profile(model, list(inputs), train_step=True, **options).train_step


class Function(nn.Module):
    """`body(x, *weights)`, with weights of these shapes."""

    def __init__(self, body, *shapes):
        super().__init__()
        self.body, self.weights = body, nn.ParameterList(torch.randn(shape) for shape in shapes)

    def forward(self, x):
        return self.body(x, *self.weights)


class Residual(nn.Module):
    def __init__(self, reentrant=None):
        super().__init__()
        self.stem, self.reentrant = nn.Linear(32, 32), reentrant
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 128), nn.GELU(), nn.Linear(128, 32), nn.Tanh())
            for _ in range(4)
        )

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = x + (block(x) if self.reentrant is None else checkpoint(block, x, use_reentrant=self.reentrant))
        return x


class Routed(nn.Module):
    """It reads the router's choices, so skipped operators must run after all."""

    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(32, 4), nn.ModuleList(nn.Linear(32, 32) for _ in range(4))

    def forward(self, x):
        (gate, choice), out = self.router(x).softmax(-1).max(-1), torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            (rows,) = torch.where(choice == number)
            out.index_add_(0, rows, expert(x[rows]).relu() * gate[rows, None])
        return out


class Remembering(nn.Module):
    """The last step's features are still there while the next step makes its own."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(32, 64)

    def forward(self, x):
        x = self.layer(x)
        self.features = x.detach().repeat(1, 8)
        return x


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient @ weight.T, x.T @ gradient


def penalised(x, first, second):
    x = x.detach().requires_grad_()
    with torch.enable_grad():
        (slope,) = torch.autograd.grad(((x @ first).tanh() @ second).sum(), x, create_graph=True)
    return slope.square().mean()


def convolutions():
    layers = [nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(True), nn.Conv2d(16, 16, 3, groups=4), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.ConvTranspose2d(16, 8, 2, 2), nn.GroupNorm(2, 8), nn.AvgPool2d(2), nn.Hardswish())


def half_frozen():
    model = Residual()
    model.stem.requires_grad_(False)
    model.blocks[::2].requires_grad_(False)
    return model


MODELS = {
    "convolutions": (convolutions, (8, 3, 32, 32)),
    "channels last": (lambda: convolutions().to(memory_format=torch.channels_last), (8, 3, 32, 32)),
    "residual": (Residual, (4, 128, 32)),
    "half frozen": (half_frozen, (4, 128, 32)),
    "checkpointed": (lambda: Residual(False), (4, 128, 32)),
    "reentrant": (lambda: Residual(True), (4, 128, 32)),
    "attention": (lambda: nn.TransformerEncoderLayer(32, 4, 64, 0, batch_first=True), (4, 128, 32)),
    "routed": (Routed, (1024, 32)),
    "remembering": (Remembering, (512, 32)),
    "weights dominate": (lambda: nn.Linear(512, 512), (2, 512)),
    "tied": (lambda: Function(lambda x, w: (x @ w).relu() @ w.T, (256, 256)), (16, 256)),
    "fan-out": (lambda: Function(lambda x, w: sum([x @ w] * 2).sin() + (y := x @ w).cos() * y, (8, 64)), (512, 8)),
    "own function": (lambda: Function(lambda x, w: Square.apply(x * w[0], w), (64, 64)), (512, 64)),
    "gradient penalty": (lambda: Function(penalised, (32, 64), (64, 2)), (512, 32)),
    "two dtypes": (lambda: Function(lambda x, a, b: x @ a @ b.float(), (256, 256), (256, 256)), (2, 256)),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_step_costs_what_a_real_one_does(name, request):
    torch.manual_seed(0)
    build, shape = MODELS[name]
    model, x = build(), torch.randn(shape)
    if name == "two dtypes":
        model.weights[1].data = model.weights[1].data.double()
    small = step_of(model, x)
    if name != "gradient penalty":  # in eval mode, that takes a real run
        request.getfixturevalue("skipping")
    large = step_of(model, x)
    assert (large.macs, large.memory) == (small.macs, small.memory)
    assert small.macs.total == real_steps.real_macs(model, [x])
    assert small.macs.uncounted == []
    assert small.memory.peak_bytes == pytest.approx(real_steps.real_peaks(model, [x])[1], rel=0.015)


@pytest.mark.parametrize(("optimizer", "copies"), [("adamw", 5), ("sgd", 3)])
def test_the_optimizer_decides_where_weights_dominate(optimizer, copies):
    model, x = nn.Linear(512, 512, bias=False), torch.randn(2, 512)
    memory = step_of(model, x, optimizer=optimizer).memory
    assert memory.peak_bytes == pytest.approx(copies * 512 * 512 * 4, rel=0.01)
    assert memory.peak_bytes == pytest.approx(real_steps.real_peaks(model, [x], optimizer)[1], rel=0.001)
    assert memory.at_peak.total == memory.peak_bytes == max(moment.total for moment in memory.timeline)


@pytest.mark.parametrize(
    ("body", "shapes", "forward", "factors"),
    [
        (lambda x, w: x @ w, [(8,)], 6 * 8, 1),
        (lambda x, w, v: (x * v) @ w, [(8,), (8,)], 6 * 8, 2),
        (lambda x, w: x[0] @ w, [(8,)], 8, 1),
        (lambda x, w: torch.cdist(x, w), [(5, 8)], 6 * 5 * 8, 1),
        (lambda x, w: torch.cdist(x.repeat(10, 1), w), [(50, 8)], 60 * 50 * 8, 1),
        (lambda x, w: torch.linalg.vecdot(x, w), [(8,)], 6 * 8, 1),
        (lambda x, w: torch.einsum("bi,ij->bj", x[:, :1], w), [(1, 5)], 6 * 5, 1),
        (lambda x, w: F.bilinear(x, x, w), [(3, 8, 8)], 6 * 3 * 9 * 8, 1),
        (lambda x, w: torch.eye(6).to_sparse() @ (x * w), [(8,)], 6 * 8, 1),
        (lambda x, w: x.cfloat() @ w.cfloat(), [(8, 3)], 4 * 6 * 8 * 3, 1),
    ],
)
def test_a_product_is_paid_again_for_each_factor_with_a_gradient(body, shapes, forward, factors):
    report = dl_depth.profile(Function(body, *shapes), ["6x8"], train_step=True)
    macs = report.train_step.macs
    assert (report.macs.total, macs.forward, macs.backward, macs.uncounted) == (forward, forward, factors * forward, [])


def test_the_derivatives_of_an_extensions_operators_follow_from_their_rules():
    ops = pytest.importorskip("torchvision.ops")
    boxes = torch.tensor([[0.0, 0, 0, 4, 4]])

    def body(x, kernel):
        return ops.roi_align(ops.deform_conv2d(x, torch.zeros(1, 18, 6, 6), kernel), boxes, 2)

    macs = step_of(Function(body, (5, 3, 3, 3)), "1x3x8x8").macs
    assert (macs.forward, macs.backward, macs.uncounted) == (36 * 5 * 27, 36 * 5 * 27, [])


def test_an_operator_without_a_rule_makes_a_lower_bound_that_passes_no_limit():
    model = Function(lambda x, w: x * torch.linalg.matrix_exp(w).sum(), (4, 4))
    assert "linalg_matrix_exp" in step_of(model, "2x4").macs.uncounted
    with pytest.raises(dl_depth.DlDepthError, match="lower bound"):
        step_of(model, "2x4", fail_on=["train_macs:1T"])


@pytest.mark.parametrize(("kind", "gates"), [(nn.LSTM, 4), (nn.GRU, 3), (nn.RNN, 1)])
def test_recurrent_layers_are_paid_per_time_step(kind, gates):
    macs = step_of(kind(8, 16), "5x2x8").macs
    by_input, by_state = gates * 16 * 8 * 2, gates * 16 * 16 * 2
    assert macs.forward == 5 * (by_input + by_state)
    assert macs.backward == 5 * by_input + (2 * 5 - 1) * by_state  # the first state needs no gradient


@pytest.mark.parametrize(("learned", "products"), [("qkv", 4), ("q", 2), ("qv", 3), ("v", 1)])
def test_attention_is_its_two_products(learned, products):
    def attend(x, scale):
        return F.scaled_dot_product_attention(*(x * scale if name in learned else x for name in "qkv"))

    macs = step_of(Function(attend, (8,)), "2x3x16x8").macs
    assert (macs.forward, macs.backward) == (2 * 2 * 3 * 16 * 16 * 8, products * 2 * 3 * 16 * 16 * 8)


@pytest.mark.parametrize("options", [{}, {"dropout_p": 0.1}, {"is_causal": True, "dropout_p": 0.5}])
def test_attention_keeps_no_scores_even_with_dropout(options):
    model = Function(lambda x, w: F.scaled_dot_product_attention(x * w, x, x, **options).sum(), (8,))
    memory, rows = step_of(model, "2x4x512x8").memory, 2 * 4 * 512
    assert memory.saved_bytes == 4 * (2 * rows * 8 + rows) + 4  # the query, the result, a number a row; the loss
    assert memory.peak_bytes < 4 * rows * 512 / 4


@pytest.mark.parametrize("script", [lambda model: model, torch.jit.script])
def test_a_dropout_mask_takes_a_byte_an_element(script):
    def saved(p):
        return step_of(script(nn.Sequential(nn.Linear(8, 100), nn.Dropout(p), nn.Linear(100, 4))), "64x8").memory

    assert saved(0.5).saved_bytes - saved(0.0).saved_bytes == 64 * 100


def test_rms_norm_keeps_its_input_and_a_number_a_row():
    model = Function(lambda x, w, v: F.rms_norm(x + v, [32], w).sum(), (32,), (32,))
    assert step_of(model, "64x32").memory.saved_bytes == 4 * (64 * 32 + 64) + 4


def test_a_head_that_runs_only_in_training_counts_and_an_idle_one_has_no_state():
    class Heads(nn.Module):
        def __init__(self):
            super().__init__()
            self.head, self.idle = nn.Linear(8, 4, False), nn.Linear(8, 100, False)
            self.auxiliary = nn.Sequential(nn.Linear(8, 6, False), nn.Tanh())

        def forward(self, x):
            return (self.head(x), self.auxiliary(x)) if self.training else self.head(x)

    step = step_of(Heads(), "2x8")
    assert (step.macs.forward, step.macs.total, step.macs.per_sample) == (2 * 8 * 10, 4 * 8 * 10, 2 * 8 * 10)
    assert (step.memory.gradient_bytes, step.memory.optimizer_bytes) == (4 * 80, 8 * 80)
    assert (step.without_gradient, step.memory.saved_in_training_only) == (["idle.weight"], 4 * 2 * 6)


@pytest.mark.parametrize("pattern", ["blocks.*", "blocks", "Sequential"])
def test_checkpoint_gives_what_editing_the_code_would(pattern):
    asked, edited = step_of(Residual(), "4x128x32", checkpoint=pattern), step_of(Residual(False), "4x128x32")
    assert asked.checkpointed == [f"blocks.{number}" for number in range(4)]
    assert (asked.macs, asked.memory.peak_bytes) == (edited.macs, edited.memory.peak_bytes)
    assert asked.macs.recomputed == 4 * 2 * 512 * 32 * 128


def test_amp_is_a_real_step_where_the_devices_agree():
    model, x = nn.Sequential(nn.Linear(32, 256), nn.ReLU(), nn.Linear(256, 4)), torch.randn(1024, 32)
    real = real_steps.real_peaks(model, [x], amp=torch.bfloat16)[1]
    assert step_of(model, x, amp="bfloat16").memory.peak_bytes == pytest.approx(real, rel=0.02)


@pytest.mark.parametrize("activation", [nn.SiLU, nn.Mish])
def test_a_derivative_with_a_kernel_of_its_own_makes_one_tensor(activation):
    ours, plain = (
        step_of(nn.Sequential(nn.Linear(8, 64), layer_class(), nn.Linear(64, 2)), "512x8")
        for layer_class in (activation, nn.GELU)
    )
    assert ours.memory.peak_bytes == plain.memory.peak_bytes


def test_dtype_gives_what_casting_the_model_would():
    model = Residual()
    cast, edited = step_of(model, "4x16x32", dtype="bf16"), step_of(copy.deepcopy(model).bfloat16(), "4x16x32")
    assert cast == edited
    assert cast.memory.weight_bytes == 2 * sum(parameter.numel() for parameter in model.parameters())
    assert model.stem.weight.dtype == torch.float32


@pytest.mark.skipif(not torch.distributed.is_available(), reason="needs torch.distributed")
def test_shards_against_a_real_run_of_two_processes(tmp_path):
    cases = [(128, 6, 8, "adamw"), (128, 2, 32, "sgd"), (128, 6, 256, "adamw"), (64, 8, 1024, "adamw")]
    cases = [(*case, None, 1) for case in cases] + [(128, 6, 256, "sgd", None, 2)]
    cases += [(128, 6, rows, "sgd", "bfloat16", 1) for rows in (8, 256, 1024)]
    for (width, blocks, rows, *settings), real in zip(cases, real_fsdp.run(tmp_path, cases), strict=True):
        options = dict(zip(("optimizer", "amp", "accumulate"), settings, strict=True))
        step = step_of(real_fsdp.Tower(width, blocks), (rows, width), shards=2, **options)
        assert step.memory.peak_bytes == pytest.approx(real, rel=0.03), (rows, options)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("amp", [None, "float16"])
@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.Sequential(nn.Linear(256, 2048), nn.ReLU(), nn.Dropout(0.5), nn.Linear(2048, 256), nn.RMSNorm(256)),
        lambda: nn.TransformerEncoderLayer(256, 4, 1024, dropout=0.1, batch_first=True),
    ],
)
def test_the_peak_is_that_of_a_real_step_on_a_gpu(build, amp):
    step = step_of(build(), "256x1024x256", amp=amp, device="cuda")  # so that cuBLAS's 64 MiB are under 3%
    assert step.memory.peak_bytes == pytest.approx(step.measured.peak_bytes, rel=0.03)


class Clamped(nn.Linear):
    """It assigns to its weight's `.data`, before or after it has used the weight."""

    def __init__(self, is_before):
        super().__init__(256, 256, bias=False)
        self.is_before = is_before

    def forward(self, x):
        early = None if self.is_before else super().forward(x)
        self.weight.data = self.weight.data.clamp(-1, 1)
        return super().forward(x) if self.is_before else early


@pytest.mark.parametrize(("is_before", "copies"), [(True, 4), (False, 5)])
def test_a_weight_that_is_assigned_counts_once_unless_the_old_one_is_saved(is_before, copies):
    model = nn.Sequential(nn.Linear(256, 256, bias=False).requires_grad_(False), nn.Linear(256, 1), nn.Linear(1, 256))
    model.append(Clamped(is_before))
    step = step_of(model, "2x256", optimizer="sgd", device="cpu")
    # The frozen weight; the clamped one with its momentum and its gradient; and the old one, if a view of it is saved.
    expected = copies * 4 * 256 * 256
    assert step.memory.peak_bytes == pytest.approx(expected, rel=0.03)
    assert step.measured.peak_bytes == pytest.approx(expected, rel=0.03)
