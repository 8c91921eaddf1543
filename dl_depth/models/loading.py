"""The one way from a MODEL, its arguments and its inputs to something that can be run."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from dl_depth.capture import isolation
from dl_depth.capture.containers import find_tensors
from dl_depth.capture.subject import Arguments, Subject
from dl_depth.errors import DlDepthError, did_you_mean, listed
from dl_depth.models import catalog, user_code
from dl_depth.models.inputs import Fit, Inputs, as_arguments, make_tensors, read_inputs, with_defaults
from dl_depth.models.source import Source
from dl_depth.shapes import Input, parse_shape, show_shape

_AS_GIVEN = Fit()
_CLASS_COUNTS = ("num_classes", "n_classes", "num_class", "nb_classes")
_CHECKPOINTS = (".pt", ".pth", ".ckpt", ".safetensors", ".bin", ".pkl", ".pickle", ".onnx", ".gguf", ".npz", ".tar")


@contextmanager
def open_model(
    model: "str | Path | nn.Module",
    inputs: Inputs,
    args: dict[str, Any],
    inputs_from: str | None = None,
    fit: Fit = _AS_GIVEN,
) -> Iterator[Subject]:
    """While the context lasts, the user's code is importable, libraries are quiet, and global state is on loan."""
    given, args = read_inputs(inputs), dict(args)
    has_inputs = bool(given.args or given.kwargs)
    if has_inputs and inputs_from:
        raise DlDepthError("Give the inputs with either -i or --inputs-from, not both.")
    with isolation.quiet(), isolation.global_state_restored(), ExitStack() as stack:
        source = _source(model, args, fit, stack)
        supply = _input_function(inputs_from, stack) if inputs_from else None

        def make_inputs(module: nn.Module) -> Arguments:
            if supply:
                try:
                    return as_arguments(supply())
                except (Exception, SystemExit) as error:
                    raise DlDepthError(f"{inputs_from} failed{subject.explain(error)}") from error
            wanted = fit.applied_to(
                with_defaults(given, source.default_inputs(module)) if source.default_inputs else given
            )
            if not wanted.args and not wanted.kwargs:
                raise DlDepthError(
                    f"{source.name} has no default input. Give its shape, as in -i 1x3x224x224, or use --inputs-from."
                )
            return make_tensors(wanted, module)

        has_tensors = bool(supply or find_tensors(given))
        subject = Subject(source.name, source.build, make_inputs, source.borrowed, source.file, args, has_tensors)
        yield subject


def _source(model: "str | Path | nn.Module", args: dict[str, Any], fit: Fit, stack: ExitStack) -> Source:
    """Adds to `args` what `fit` asks for, where the model takes it."""
    if isinstance(model, nn.Module):
        return _from_object(model, type(model).__name__, args, None)
    if not isinstance(model, str | Path):
        raise DlDepthError(f"A model is a MODEL string or a torch.nn.Module, not a {type(model).__name__}.")
    reference = str(model).strip()
    library, colon, name = reference.partition(":")
    if colon and library.lower() in ("torchvision", "timm"):
        from dl_depth.models import vision

        fit.set_classes(args, "num_classes")
        return (vision.from_timm if library.lower() == "timm" else vision.from_torchvision)(name.strip(), args)
    if colon and library.lower() == "hf":
        from dl_depth.models.huggingface import from_huggingface

        fit.set_classes(args, "num_labels")
        return stack.enter_context(from_huggingface(name.strip(), args))
    target, attribute = user_code.split_reference(reference)
    suffix = Path(target).suffix.lower()
    if suffix in catalog.SPEC_SUFFIXES:
        return _from_spec(reference, Path(target).expanduser(), args, fit)
    if suffix in _CHECKPOINTS and attribute is None:
        raise DlDepthError(
            f"{reference} holds weights, and dldepth neither needs nor unpickles them. Pass the code that builds the "
            "model (net.py:Net), a library name (timm:NAME), or hf:FOLDER for a folder with a config.json."
        )
    if suffix == ".py" or attribute:
        module = stack.enter_context(user_code.imported(target))
        candidates = _candidates(module)
        found = user_code.attribute(module, attribute or _only(candidates, target), target, candidates)
        for parameter in [] if isinstance(found, nn.Module) else _parameters(found) or []:
            if parameter.name in _CLASS_COUNTS:
                fit.set_classes(args, parameter.name)
        return _from_object(found, reference, args, Path(target).expanduser() if suffix == ".py" else None)
    if "/" in reference or suffix:
        hub = (
            f" For a Hugging Face model, pass hf:{reference}."
            if "/" in reference and not Path(reference).is_file()
            else ""
        )
        raise DlDepthError(
            f"{reference} is not a spec (.yaml), Python code (net.py:Net, package.module:build) "
            f"or a saved report (.json).{hub}"
        )
    file = catalog.find_builtin(reference)
    return _from_spec(file.stem, file, args, fit)


def _from_spec(name: str, path: Path, args: dict[str, Any], fit: Fit) -> Source:
    from dl_depth.models.assembly import assemble
    from dl_depth.models.spec import load_spec

    fit.set_classes(args, "num_classes")
    spec = load_spec(path, args)
    if fit.size:  # the widths of its linear layers follow its input
        args["input"] = show_shape((*parse_shape(spec.input)[:2], fit.size, fit.size))
        spec = load_spec(path, args)
    return Source(name, lambda: assemble(spec, name), lambda _: [Input(parse_shape(spec.input))])


def _candidates(module: ModuleType) -> list[str]:
    """The module's own model classes; failing those, its model instances, or else its functions."""
    public = {name: item for name, item in vars(module).items() if not name.startswith("_")}
    own = {name: item for name, item in public.items() if getattr(item, "__module__", None) == module.__name__}
    return (
        [name for name, item in own.items() if isinstance(item, type) and issubclass(item, nn.Module)]
        or [name for name, item in public.items() if isinstance(item, nn.Module)]
        or [name for name, item in own.items() if inspect.isfunction(item)]
    )


def _only(candidates: list[str], target: str) -> str:
    if len(candidates) != 1:
        found = f"defines {listed(candidates)}" if candidates else "defines no model of its own"
        raise DlDepthError(f"{target} {found}. Name the one to use, as in {target}:{(candidates or ['Net'])[-1]}.")
    return candidates[0]


def _from_object(found: Any, name: str, args: dict[str, Any], file: Path | None) -> Source:
    if isinstance(found, nn.Module):
        if args:
            raise DlDepthError(f"{name} is already built, so it takes no arguments. Name its class, or leave them out.")
        return Source(name, lambda: found, borrowed=True, file=file)
    if not callable(found):
        raise DlDepthError(
            f"{name} is a {type(found).__name__}. Name a model class, a function that builds one, or a model."
        )
    _check_arguments(found, name, args)
    return Source(name, lambda: found(**args), file=file)


def _parameters(factory: Any) -> list[inspect.Parameter] | None:
    try:
        return list(inspect.signature(factory).parameters.values())
    except (ValueError, TypeError):
        return None


def _check_arguments(factory: Callable[..., Any], name: str, args: dict[str, Any]) -> None:
    if (parameters := _parameters(factory)) is None:
        return
    named = [
        parameter for parameter in parameters if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    ]
    known = [parameter.name for parameter in named]
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        for key in args.keys() - set(known):
            raise DlDepthError(
                f"{name} has no argument {key!r}.{did_you_mean(key, known)} It takes {listed(known) or 'none'}."
            )
    if missing := [
        parameter.name for parameter in named if parameter.default is parameter.empty and parameter.name not in args
    ]:
        flags = " ".join(f"--arg {key}=VALUE" for key in missing)
        raise DlDepthError(f"{name} needs {listed(missing)}. Add {flags}, or name a function that builds the model.")


def _input_function(reference: str, stack: ExitStack) -> Callable[[], Any]:
    target, name = user_code.split_reference(reference)
    if name is None:
        raise DlDepthError(f"Name the function that makes the inputs, as in --inputs-from {target}:make_inputs.")
    found = user_code.attribute(stack.enter_context(user_code.imported(target)), name, target, [])
    return found if callable(found) else lambda: found
