"""Makes a run repeatable: all of its floats have one width, and its random draws are the same everywhere."""

import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from dl_depth.engine.capture.patches import patched
from dl_depth.engine.figures.spelling import show_option
from dl_depth.engine.graph.trace import NORMAL_DRAWS, UNIFORM_DRAWS
from dl_depth.engine.operators import torch_private
from dl_depth.engine.operators.invocation import Invocation, options_of, tensors_in
from dl_depth.engine.operators.registry import operator_of
from dl_depth.features.confirming.noise import fill_with, period_for

_HIGH = 0.97  # the first number of each uniform draw, so that stochastic depth keeps the first sample's branch
_LOW = 0.0005  # the second, so that the next sample takes a choice such as dropping its label
_MOST_REPEATS = 1000  # of one draw, after which it changes, or rejection sampling would never end


class RepeatableArithmetic(torch_private.OperatorMode):
    """Runs each operator in one dtype, and answers random draws from fixed tables.

    A draw depends only on its size, so neither the order of branches nor the code that draws initial weights can shift
    it. A cast to 16 bits still rounds, but its result is wide again.
    """

    def __init__(self, dtype: torch.dtype, *, draws_low: bool = False) -> None:
        super().__init__()
        self._draws_low = draws_low
        self._dtype = dtype
        self._draws: Counter[int] = Counter()  # by their size
        self._most_repeats = _MOST_REPEATS
        self.keeps_casts = False  # the result of a cast to 16 bits stays narrow, until an operator reads it
        self.latest_uniform: torch.Tensor | None = None
        self.operator_sum: int | None = None  # once it is set, a checksum of each call is added

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Applies this arithmetic to the code that runs in the context."""
        before = torch.get_default_dtype()
        torch.set_default_dtype(self._dtype)
        try:
            with patched({"torch.nn.init._no_grad_trunc_normal_": lambda _: _clamped_normal}), self:
                yield
        finally:
            torch.set_default_dtype(before)

    def restart_draws(self, *, are_distinct: bool = False) -> None:
        """Forgets the draws so far. From now on, those of one size differ from each other only if `are_distinct`."""
        self._draws.clear()
        self._most_repeats = 1 if are_distinct else _MOST_REPEATS

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        with torch_private.unobserved():
            asked = Invocation(operator_of(func), args, kwargs or {})
            call = self._widened(asked)
            result = self._draw(call) if call.generator else func(*call.args, **call.kwargs)
            if self.operator_sum is not None:
                self.operator_sum += _checksum(call, result)
            if call.name == "lift_fresh":  # a tensor from a list or from NumPy
                return self._wide(result)
            wanted = asked.kwargs.get("dtype")
            if call.name == "_to_copy" and wanted and wanted.is_floating_point and wanted.itemsize < 4:
                return result.to(wanted) if self.keeps_casts else result.to(wanted).to(result.dtype)
            return result

    def _wide_dtype(self, dtype: torch.dtype) -> torch.dtype:
        if dtype.is_floating_point and dtype.itemsize < self._dtype.itemsize:
            return self._dtype
        if dtype.is_complex and dtype.itemsize < 2 * self._dtype.itemsize:
            return self._dtype.to_complex()
        return dtype

    def _wide(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self._wide_dtype(tensor.dtype))

    def _is_narrow(self, tensor: torch.Tensor) -> bool:
        return self._wide_dtype(tensor.dtype) != tensor.dtype

    def _widened(self, call: Invocation) -> Invocation:
        """Returns the call with wide operands and a wide result, unless it views or writes a narrow tensor."""
        if dtype := call.kwargs.get("dtype"):
            call = Invocation(call.operator, call.args, call.kwargs | {"dtype": self._wide_dtype(dtype)})
        if not call.operator.touches_elements or not any(map(self._is_narrow, call.tensors)):
            return call
        if any(map(self._is_narrow, call.written)):
            return call
        return call.with_tensors(self._wide)

    def _name_of_draw(self, size: int) -> str:
        repeat = self._draws[size] // self._most_repeats
        self._draws[size] += 1
        return f"draw {repeat} of {size}"

    def _draw(self, call: Invocation) -> Any:
        """Runs a call that draws random numbers."""
        if call.name not in (*UNIFORM_DRAWS, *NORMAL_DRAWS, "bernoulli"):
            torch.default_generator.manual_seed(zlib.crc32(self._name_of_draw(0).encode()))
            return call.run_whole()
        result = call.written[0] if call.written else call.run_whole()
        size = result.numel()
        name = self._name_of_draw(size)
        if call.name in NORMAL_DRAWS:
            mean, std = _argument(call, "mean", 0), _argument(call, "std", 1)
            return _fill(result, period_for(name, size), lambda noise, mean, std: mean + std * noise, mean, std)
        uniform = period_for(name, size, "uniform").clone()
        uniform[:1] = _HIGH
        if self._draws_low:
            uniform[1:2] = _LOW
        if call.name == "bernoulli":
            chance = _argument(call, "p", call.args[0])
            if isinstance(chance, torch.Tensor):  # torch then draws just what `rand < chance` does
                return _fill(result, uniform, lambda noise, chance: noise < chance, chance)
            # As `floor(chance + rand)`, which is how others spell it.
            return _fill(result, uniform, lambda noise, chance: noise >= 1 - chance, chance)
        low, high = _argument(call, "from", 0), _argument(call, "to", 1)
        self.latest_uniform = result
        return fill_with(result, low + (high - low) * uniform)


def _checksum(call: Invocation, result: Any) -> int:
    """Returns a checksum of the operator, its options and the shapes of its results."""
    options = [show_option(value) for _, value in options_of(call)]
    shapes = [tuple(tensor.shape) for tensor in tensors_in([result]) if not tensor.is_nested]
    return zlib.crc32(f"{call.name}{options}{shapes}".encode())


def _argument(call: Invocation, name: str, otherwise: Any) -> Any:
    return call[name] if name in call.operator.positions else otherwise


def _fill(result: torch.Tensor, period: torch.Tensor, transform: Callable[..., Any], *settings: Any) -> torch.Tensor:
    """Fills the result with `transform(noise, *settings)`. The settings are numbers, or tensors that broadcast."""
    if not tensors_in(settings):
        return fill_with(result, transform(period, *settings))
    noise = fill_with(torch.empty(result.shape, dtype=torch.float64), period)
    return result.copy_(transform(noise, *settings))


def _clamped_normal(tensor: torch.Tensor, mean: float, std: float, a: float, b: float, generator: Any = None) -> Any:
    """Stands in for `trunc_normal_`, which would draw again until every number is within the bounds."""
    with torch.no_grad():
        return tensor.normal_(mean, std).clamp_(a, b)
