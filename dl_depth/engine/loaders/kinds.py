"""The kinds of MODEL. The first loader that accepts a reference loads it.

`--help` reads this file, so each loader imports what it needs when it is called.
"""

import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from dl_depth.engine.capture.loaded import Loaded
from dl_depth.engine.graph.shapes import Input, parse_shape, show_shape
from dl_depth.engine.loaders.context import Context
from dl_depth.engine.loaders.specs import catalog
from dl_depth.support.arguments import refuse_dotted
from dl_depth.support.errors import DlDepthError
from dl_depth.support.references import split_reference

_MODEL_FILES = (
    ".pt", ".pth", ".ckpt", ".safetensors", ".bin", ".pkl", ".pickle", ".gguf", ".npz", ".tar", ".onnx", ".pt2", ".ts",
    ".jit", ".torchscript", ".ptl",
)  # fmt: skip


class Loader(NamedTuple):
    help: str
    accepts: Callable[[str], bool]
    load: Callable[[str, Context], Loaded]


LOADERS: list[Loader] = []


def _loader(help: str, accepts: Callable[[str], bool]) -> Callable[[Callable[[str, Context], Loaded]], None]:
    return lambda load: LOADERS.append(Loader(help, accepts, load))


def forms() -> str:
    return ", ".join(loader.help for loader in LOADERS if loader.help)


def _suffix(reference: str) -> str:
    return Path(split_reference(reference)[0]).suffix.lower()


@_loader("torchvision:NAME, timm:NAME", lambda reference: reference.lower().startswith(("torchvision:", "timm:")))
def _vision(reference: str, context: Context) -> Loaded:
    from dl_depth.engine.loaders import vision

    refuse_dotted(context.args)
    library, _, name = reference.partition(":")
    context.fit.set_classes(context.args, "num_classes")
    return (vision.from_timm if library.lower() == "timm" else vision.from_torchvision)(name.strip(), context.args)


@_loader("hf:REPO", lambda reference: reference.lower().startswith("hf:"))
def _huggingface(reference: str, context: Context) -> Loaded:
    from dl_depth.engine.loaders.huggingface.models import from_huggingface

    return from_huggingface(reference.partition(":")[2].strip(), context)


@_loader("a spec (net.yaml)", lambda reference: _suffix(reference) in catalog.SPEC_SUFFIXES)
def _spec_file(reference: str, context: Context) -> Loaded:
    return _from_spec(reference, Path(split_reference(reference)[0]).expanduser(), context)


@_loader(
    "your code (net.py:Net, package.module:build)",
    lambda reference: _suffix(reference) == ".py" or split_reference(reference)[1] is not None,
)
def _code(reference: str, context: Context) -> Loaded:
    from dl_depth.engine.loaders.objects import from_code

    refuse_dotted(context.args)
    return from_code(reference, context)


@_loader("", lambda reference: "/" in reference or bool(_suffix(reference)))
def _other_file(reference: str, context: Context) -> Loaded:
    if _suffix(reference) in _MODEL_FILES:
        raise DlDepthError(_advice_for_file(reference, _suffix(reference)))
    is_repository = "/" in reference and not Path(reference).is_file()
    hub = f" For a Hugging Face model, pass hf:{reference}." if is_repository else ""
    hub = " An input after @ is a whole shape, as in @1x3x416x416." if "@" in reference else hub
    raise DlDepthError(f"{reference} is not a MODEL. That is one of {forms()}, or a saved report (.json).{hub}")


@_loader("a built-in (resnet50)", lambda _: True)
def _builtin(reference: str, context: Context) -> Loaded:
    file = catalog.find_builtin(reference, f" Other models are given as {forms()}.")
    return _from_spec(file.stem, file, context)


def _from_spec(name: str, path: Path, context: Context) -> Loaded:
    from dl_depth.engine.loaders.specs.assembly import assemble
    from dl_depth.engine.loaders.specs.spec import load_spec

    args, fit = context.args, context.fit
    fit.set_classes(args, "num_classes")
    spec = load_spec(path, args)
    if fit.size:  # the widths of its linear layers follow its input
        args["input"] = show_shape((*parse_shape(spec.input)[:2], fit.size, fit.size))
        spec = load_spec(path, args)
    return Loaded(name, lambda: assemble(spec, name), lambda _: [Input(parse_shape(spec.input))])


def _advice_for_file(reference: str, suffix: str) -> str:
    if suffix == ".onnx":
        return f"{reference} is an ONNX graph, which dldepth does not read. Pass the PyTorch code that exported it."
    path = Path(reference).expanduser()
    names = zipfile.ZipFile(path).namelist() if zipfile.is_zipfile(path) else []
    if suffix == ".pt2" or any(name.endswith("/constants.pkl") for name in names):
        what, loader = ("an exported program", "export") if suffix == ".pt2" else ("a TorchScript model", "jit")
        return (
            f"{reference} names {what}. Loading one can run code, so that is left to you. If you trust the file, "
            f"write `def build(): return torch.{loader}.load({reference!r})` in net.py, and pass net.py:build."
        )
    return (
        f"{reference} holds weights, and dldepth neither needs nor unpickles them. Pass the code that builds the "
        "model (net.py:Net), a library name (timm:NAME), or hf:FOLDER for a folder with a config.json."
    )
