"""Decides which call in a script is the first call of its model."""

import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FunctionType
from typing import Any, NamedTuple, NoReturn

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from dl_depth.engine.capture.containers import Arguments, find_tensors
from dl_depth.engine.capture.patches import patched
from dl_depth.engine.loaders.scripts.recipe import RecipeWatcher
from dl_depth.engine.loaders.scripts.stopping import Brake
from dl_depth.engine.loaders.scripts.variables import (
    has_weights,
    holds,
    is_in_constructor,
    named_models,
    running_frames,
)
from dl_depth.engine.operators import torch_private
from dl_depth.engine.operators.invocation import tensors_in

# These call a model only to describe or convert it, with hooks of their own and made-up inputs.
_DESCRIBERS = (
    "torchinfo", "torchsummary", "thop", "ptflops", "fvcore", "calflops", "torchprofile", "torchview", "torch.jit",
    "torch.onnx", "torch.utils.tensorboard", "tensorboardX",
)  # fmt: skip
_FRAMEWORKS = ("torch", "lightning", "pytorch_lightning")  # which tell an overridden method by its code
# A method that names one of these does more than a forward pass.
_TRAINING_WORDS = frozenset(("backward", "manual_backward", "zero_grad", "optimizers"))
_MOST_OTHERS = 8


class Call(NamedTuple):
    """A call of a module, or of one of its methods."""

    module: nn.Module
    method: str | None  # None for the module itself
    arguments: Arguments
    amp: str | None
    has_gradients: bool


class Choice(NamedTuple):
    """The call that is taken, and the models beside it."""

    call: Call
    name: str  # of its model
    others: list[str]  # as `--arg model=` takes them


class CallWatcher:
    """Sees each call of a module and of its methods, and stops the script at the one that is to be profiled."""

    def __init__(self, wanted: str | None, recipe: RecipeWatcher, brake: Brake) -> None:
        """`wanted` is the class or the variable of the model that the user has chosen, if any."""
        self._wanted = wanted
        self._recipe = recipe
        self._brake = brake
        self._open_calls: dict[int, list[tuple[Call, FunctionType]]] = {}  # of methods, by thread
        self._methods: dict[tuple[type, str], FunctionType] = {}  # the originals of those that are wrapped
        self._classes: set[type] = set()
        # By id, since a script may call a frozen module a million times first. Holding each keeps its id its own.
        self._passed_over: dict[int, tuple[nn.Module, Any]] = {}

    @contextmanager
    def watching(self) -> Iterator[None]:
        """The context in which it watches."""

        def watching_call(call: Callable[..., Any]) -> Callable[..., Any]:
            def look_and_call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
                self._on_forward(module, args, kwargs)
                return call(module, *args, **kwargs)

            return look_and_call

        def watching_class(start: Callable[..., None]) -> Callable[..., None]:
            @functools.wraps(start)
            def wrap_and_start(module: nn.Module, /, *args: Any, **kwargs: Any) -> None:
                self._wrap_methods(type(module))
                start(module, *args, **kwargs)

            return wrap_and_start

        wrappers: dict[str, Callable[[Any], Any]] = {
            "torch.nn.Module.__call__": watching_call,
            "torch.nn.Module.__init__": watching_class,
            "torch.jit._recursive.create_script_module": self._with_plain_methods,
        }
        with ExitStack() as stack:
            stack.callback(self._unwrap_methods)
            stack.enter_context(patched(wrappers))
            yield

    def _with_plain_methods(self, compile_module: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps TorchScript's compiler, which must read the methods as they were written."""

        def unwrap_and_compile(*args: Any, **kwargs: Any) -> Any:
            self._unwrap_methods()
            return compile_module(*args, **kwargs)

        return unwrap_and_compile

    def _wrap_methods(self, kind: type) -> None:
        """Watches `forward`, which some call directly, and every method that is no part of a framework."""
        for base in kind.__mro__:
            if base in self._classes or base is nn.Module or not issubclass(base, nn.Module):
                continue
            self._classes.add(base)
            for name, member in list(vars(base).items()):
                if not isinstance(member, FunctionType) or name.startswith("__"):
                    continue
                if name == "forward" or base.__module__.partition(".")[0] not in _FRAMEWORKS:
                    self._methods[base, name] = member
                    setattr(base, name, self._watched(member, name))

    def _unwrap_methods(self) -> None:
        for (kind, name), method in self._methods.items():
            if getattr(vars(kind).get(name), "__wrapped__", None) is method:
                setattr(kind, name, method)
        self._methods.clear()

    def _watched(self, method: FunctionType, name: str) -> Callable[..., Any]:
        """Returns the method, wrapped so that its arguments are known if it turns out to run the model."""

        @functools.wraps(method)
        def watched(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if name == "forward":
                self._on_forward(module, args, kwargs)
            if name == "forward" or not self._is_watching():
                return method(module, *args, **kwargs)
            call = self._call_of(module, name, args, kwargs)
            open_calls = self._open_calls.setdefault(threading.get_ident(), [])
            open_calls.append((call, method))
            try:
                result = method(module, *args, **kwargs)
            finally:
                open_calls.pop()
            # It may use the weights themselves, and call no layer.
            results = list(result.values()) if type(result) is dict else [result]
            is_computed = any(tensor.grad_fn for tensor in tensors_in(results))
            if is_computed and _is_a_pass(call, method) and self._is_the_model(module):
                self._take(self._widest(call))
            return result

        return watched

    def _is_watching(self) -> bool:
        return self._brake.is_in_script() and not self._brake.has_ended.is_set()

    def _call_of(self, module: nn.Module, method: str | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        arguments = Arguments(tuple(map(_as_given, args)), {name: _as_given(item) for name, item in kwargs.items()})
        return Call(module, method, arguments, self._recipe.amp(), torch.is_grad_enabled())

    def _on_forward(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Stops the script if this module is its model, or a part of it."""
        if self._is_watching() and self._is_the_model(module):
            self._take(self._widest(self._call_of(torch_private.unwrap(module), None, args, kwargs)))

    def _is_the_model(self, module: nn.Module) -> bool:
        """Returns whether a call of this module, or of the one whose method runs it, is the one to take."""
        running = self._open_calls.get(threading.get_ident(), [])
        circumstances = (
            self._recipe.optimizer_count,
            torch.is_grad_enabled(),
            [id(call.module) for call, _ in running],
        )
        if self._passed_over.get(id(module), (None, None))[1] == circumstances:
            return False
        if has_weights(module) and (is_in_constructor() or _is_being_described()):
            return False
        if has_weights(module) and self._is_to_be_taken(module):
            return True
        self._passed_over[id(module)] = module, circumstances
        return False

    def _is_to_be_taken(self, module: nn.Module) -> bool:
        holders = [torch_private.unwrap(module), *(call.module for call, _ in self._calls_around(module))]
        if self._wanted:
            return any(map(self._is_wanted, holders))
        if self._brake.is_in_child():
            return True  # or an evaluator there would run on, and save its best model
        if self._recipe.is_fitting and not self._recipe.trains_anything() and not torch.is_grad_enabled():
            return False  # a baseline or a cache is being prepared, on other batches
        # A frozen encoder only makes the inputs of the model that is trained.
        return any(map(self._recipe.is_trained, holders)) or not self._trains_another()

    def _is_wanted(self, module: nn.Module) -> bool:
        if self._wanted == type(module).__name__:
            return True
        namesakes = [model for model, names in named_models().items() if self._wanted in names]
        whole_models = [model for model in _models_beside(None) if model in namesakes]
        return module in (whole_models or namesakes)  # a part of a model may have the name of another model

    def _trains_another(self) -> bool:
        return self._recipe.trains_anything() or any(map(self._recipe.is_trained, named_models()))

    def _calls_around(self, module: nn.Module) -> list[tuple[Call, FunctionType]]:
        """Returns the running calls of methods whose modules hold this one, from the outermost."""
        running = self._open_calls.get(threading.get_ident(), [])
        return [(call, method) for call, method in running if holds(call.module, module)]

    def _widest(self, inner: Call) -> Call:
        """Returns the call of a method around this one, such as `training_step`, if only that runs all the weights."""
        if self._wanted and self._is_wanted(inner.module):
            return inner
        inner_weights = set(map(id, inner.module.parameters()))
        for call, method in self._calls_around(inner.module):
            has_more = any(
                weight.requires_grad and id(weight) not in inner_weights for weight in call.module.parameters()
            )
            if has_more and _is_a_pass(call, method):
                return call
        return inner

    def _take(self, call: Call) -> NoReturn:
        kind = type(call.module)
        beside = _models_beside(call.module)
        trained = {model: names for model, names in beside.items() if self._recipe.is_trained(model)}
        # A twin that is not trained is an average or a target, which has the same figures.
        frozen = {
            model: names
            for model, names in beside.items()
            if model not in trained and not _are_twins(model, call.module)
        }
        self._brake.stop(Choice(call, kind.__name__, _short_names(trained) + _short_names(frozen)))

    def models_in_reach(self) -> list[str]:
        """Returns the models that the script holds at this point, as `--arg model=` takes them."""
        return _short_names(_models_beside(None))


def _as_given(item: Any) -> Any:
    """Returns an argument as it is now, even if the method goes on to take items out of it."""
    return item.copy() if type(item) in (dict, list) else item


def _is_being_described() -> bool:
    """Returns whether a tool is calling the model, or a function of the script's own that prints a summary of it."""
    frames = running_frames()
    if any("summary" in frame.f_code.co_name for frame in frames):
        return True
    packages = (f"{frame.f_globals.get('__name__')}." for frame in frames)
    return any(package.startswith(f"{describer}.") for package in packages for describer in _DESCRIBERS)


def _is_a_pass(call: Call, method: FunctionType) -> bool:
    """Returns whether a method takes one batch and trains nothing, so that it can be run again and again."""
    given = (*call.arguments.args, *call.arguments.kwargs.values())
    if any(isinstance(item, DataLoader | Dataset | torch.optim.Optimizer) for item in given):
        return False
    return bool(find_tensors(given)) and _TRAINING_WORDS.isdisjoint(
        getattr(inspect.unwrap(method), "__code__", method.__code__).co_names
    )


def _models_beside(taken: nn.Module | None) -> dict[nn.Module, list[str]]:
    """Returns the outermost models in the script's variables that neither hold the taken one nor lie in it."""
    models = named_models()
    if taken is not None:
        models = {model: names for model, names in models.items() if not holds(model, taken)}
    outer = [*models, *([] if taken is None else [taken])]
    inside = {id(part) for model in outer for part in model.modules() if part is not model}
    return {model: names for model, names in models.items() if id(model) not in inside}


def _are_twins(first: nn.Module, second: nn.Module) -> bool:
    """Returns whether the two have the same layers and weights, whatever wraps them."""
    return _outline(first) == _outline(second)


def _outline(model: nn.Module) -> list[str]:
    return [repr(part) for part in model.modules() if not any(part.children())]


def _short_names(models: dict[nn.Module, list[str]]) -> list[str]:
    """Returns the first variable of each model. In sorted order, since a report must not depend on the script's."""
    return sorted({names[0] for names in models.values()})[:_MOST_OTHERS]
