"""The kinds of MODEL. The first loader that accepts a reference loads it.

`--help` reads this file, so each loader imports what it needs when it is called.
"""

import importlib.util
import re
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from dl_depth.engine.capture.loaded import Loaded
from dl_depth.engine.graph.shapes import Input, parse_shape, show_shape
from dl_depth.engine.loaders.configs.settings import read_if_named
from dl_depth.engine.loaders.context import LoaderContext
from dl_depth.engine.loaders.onnx.refusals import is_onnx
from dl_depth.engine.loaders.specs import catalog
from dl_depth.support.arguments import refuse_dotted
from dl_depth.support.errors import DlDepthError
from dl_depth.support.files import MAX_YAML_BYTES, read_bytes
from dl_depth.support.references import is_script, split_reference

_MODEL_FILES = (
    ".pt", ".pth", ".ckpt", ".safetensors", ".bin", ".pkl", ".pickle", ".gguf", ".npz", ".tar", ".pt2", ".ts",
    ".jit", ".torchscript", ".ptl",
)  # fmt: skip

_HYDRAS_KEY = re.compile(r"""^([^#\n]*\b_target_["']?|defaults) *:""", re.MULTILINE)


class Loader(NamedTuple):
    """One kind of MODEL: how the help names it, which references are of that kind, and how to load one."""

    help: str
    accepts: Callable[[str], bool]
    load: Callable[[str, LoaderContext], Loaded]


LOADERS: list[Loader] = []


def _register_loader(
    help: str, accepts: Callable[[str], bool]
) -> Callable[[Callable[[str, LoaderContext], Loaded]], None]:
    """Returns a decorator that adds a function to the end of `LOADERS`."""
    return lambda load: LOADERS.append(Loader(help, accepts, load))


def model_forms() -> str:
    """Returns the forms that a MODEL can take, as help and errors list them."""
    return ", ".join(loader.help for loader in LOADERS if loader.help)


def _suffix(reference: str) -> str:
    return Path(split_reference(reference)[0]).suffix.lower()


@_register_loader("run:SCRIPT.py", is_script)
def _load_script(reference: str, context: LoaderContext) -> Loaded:
    from dl_depth.engine.loaders.scripts.loading import from_script

    return from_script(reference, context)


@_register_loader(
    "torchvision:NAME, timm:NAME", lambda reference: reference.lower().startswith(("torchvision:", "timm:"))
)
def _load_vision(reference: str, context: LoaderContext) -> Loaded:
    from dl_depth.engine.loaders import vision

    refuse_dotted(context.args)
    _read_named_files(context)
    library, _, name = reference.partition(":")
    context.fit.set_classes(context.args, "num_classes")
    if library.lower() == "timm":
        return vision.from_timm(name.strip(), context.args)
    return vision.from_torchvision(name.strip(), context.args)


@_register_loader("hf:REPO", lambda reference: reference.lower().startswith("hf:"))
def _load_huggingface(reference: str, context: LoaderContext) -> Loaded:
    from dl_depth.engine.loaders.huggingface.models import from_huggingface

    _read_named_files(context)
    return from_huggingface(reference.partition(":")[2].strip(), context)


@_register_loader("hydra:CONFIG.yaml", lambda reference: reference.lower().startswith("hydra:"))
def _load_hydra(reference: str, context: LoaderContext) -> Loaded:
    if importlib.util.find_spec("hydra") is None:  # `pip install hydra` would bring another project
        raise DlDepthError("This needs Hydra. Install it with: pip install hydra-core (the 'hydra' extra of dldepth).")
    from dl_depth.engine.loaders.configs.hydra_models import from_hydra

    return from_hydra(reference.partition(":")[2].strip(), context)


@_register_loader("an ONNX file (net.onnx)", is_onnx)
def _load_onnx(reference: str, context: LoaderContext) -> Loaded:
    from dl_depth.engine.loaders.onnx.loading import from_onnx

    return from_onnx(reference)


@_register_loader("a spec (net.yaml)", lambda reference: _suffix(reference) in catalog.SPEC_SUFFIXES)
def _load_spec_file(reference: str, context: LoaderContext) -> Loaded:
    path = Path(split_reference(reference)[0]).expanduser()
    if path.is_file() and _HYDRAS_KEY.search(read_bytes(path, MAX_YAML_BYTES).decode("utf-8-sig", "replace")):
        raise DlDepthError(
            f"{reference} is a Hydra config, which names code to run. If you trust it, pass hydra:{reference}."
        )
    return _from_spec(reference, path, context)


@_register_loader(
    "your code (net.py:Net, package.module:build)",
    lambda reference: _suffix(reference) == ".py" or split_reference(reference)[1] is not None,
)
def _load_code(reference: str, context: LoaderContext) -> Loaded:
    from dl_depth.engine.loaders.objects import from_code

    return from_code(reference, context)


@_register_loader("", lambda reference: "/" in reference or bool(_suffix(reference)))
def _refuse_other_file(reference: str, context: LoaderContext) -> Loaded:
    """Raises an error with advice, for a path that is neither code nor a spec."""
    if _suffix(reference) in _MODEL_FILES:
        raise DlDepthError(_advice_for_file(reference, _suffix(reference)))
    hint = ""
    if "@" in reference:
        hint = " An input after @ is a whole shape, as in @1x3x416x416."
    elif "/" in reference and not Path(reference).is_file():
        hint = f" For a Hugging Face model, pass hf:{reference}."
    elif Path(reference).is_file():
        hint = " If it is a checkpoint, give it a name that ends in .pt."
    raise DlDepthError(f"{reference} is not a MODEL. That is one of {model_forms()}, or a saved report (.json).{hint}")


@_register_loader("a built-in (resnet50)", lambda _: True)
def _load_builtin(reference: str, context: LoaderContext) -> Loaded:
    file = catalog.find_builtin(reference, f" Other models are given as {model_forms()}.")
    return _from_spec(file.stem, file, context)


def _read_named_files(context: LoaderContext) -> None:
    """Puts the data of each `@FILE` in its place, for a model that takes plain values."""
    context.args.update({key: read_if_named(value) for key, value in context.args.items()})


def _from_spec(name: str, path: Path, context: LoaderContext) -> Loaded:
    from dl_depth.engine.loaders.specs.assembly import assemble
    from dl_depth.engine.loaders.specs.spec import load_spec

    _read_named_files(context)
    args = context.args
    fit = context.fit
    fit.set_classes(args, "num_classes")
    spec = load_spec(path, args)
    if fit.size:  # the widths of its linear layers follow its input
        args["input"] = show_shape((*parse_shape(spec.input)[:2], fit.size, fit.size))
        spec = load_spec(path, args)
    return Loaded(name, lambda: assemble(spec, name), lambda _: [Input(parse_shape(spec.input))])


def _advice_for_file(reference: str, suffix: str) -> str:
    """Returns what to pass instead of a file of weights, or of a saved program."""
    if suffix == ".pt2":
        return _advice_for_program(reference, "an exported program", "torch.export.load")
    if _is_torchscript(Path(reference).expanduser()):
        return _advice_for_program(reference, "a TorchScript model", "torch.jit.load")
    return (
        f"{reference} holds weights, and no code. `dldepth profile` lists them. For this command, pass the code that "
        "builds the model (net.py:Net), a library name (timm:NAME), or hf:FOLDER for a folder with a config.json."
    )


def _advice_for_program(reference: str, what: str, load_function: str) -> str:
    return (
        f"{reference} names {what}. Loading one can run code, so that is left to you. If you trust the file, "
        f"write `def build(): return {load_function}({reference!r})` in net.py, and pass net.py:build."
    )


def _is_torchscript(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return any(name.endswith("/constants.pkl") for name in archive.namelist())
