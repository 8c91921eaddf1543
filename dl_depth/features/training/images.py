"""Labelled images, from a folder or from CIFAR-10, as batches for a model."""

import hashlib
import itertools
import os
import random
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from dl_depth.engine.graph.shapes import Input, Shape
from dl_depth.support.errors import DlDepthError, import_extra, listed
from dl_depth.support.progress import Progress
from dl_depth.support.records import grouped

_TEST_FOLDERS = ("test", "val", "valid", "validation")
_MEAN, _DEVIATION = 0.5, 0.25


class Sample(NamedTuple):
    image: Any  # a path, or an array of pixels
    label: int


class ImageData(NamedTuple):
    name: str
    classes: list[str]
    train: list[Sample]
    test: list[Sample]
    skipped: Sequence[Path] = ()  # files that are not images

    def batch_for(
        self, model: str, inputs: Sequence[Input], count: int, seed: int
    ) -> tuple[torch.Tensor, torch.Tensor]:
        return Images(self.train, image_size(model, inputs)).sample(count, seed)


def find_data(name: str, limit: int | None = None) -> ImageData:
    """With `limit`, each split is cut to that many images, evenly over the classes and the same every time."""
    datasets = import_extra("torchvision.datasets", "torchvision")
    root = Path(name).expanduser()
    is_cifar = name.lower().replace("-", "") == "cifar10" and not root.is_dir()
    data = _cifar10(datasets) if is_cifar else _folder(name, root, (*datasets.folder.IMG_EXTENSIONS, ".gif", ".jfif"))
    return data._replace(train=_limited(data.train, limit), test=_limited(data.test, limit))


def _cifar10(datasets: Any) -> ImageData:
    cache = Path(torch.hub.get_dir()).parent / "datasets"
    try:
        splits = [datasets.CIFAR10(cache, train=train, download=True) for train in (True, False)]
    except (OSError, RuntimeError) as error:
        raise DlDepthError(
            f"Cannot download CIFAR-10 into {cache}: {error}. Check the network, or pass a folder of images."
        ) from error
    train, test = (list(map(Sample, split.data, split.targets)) for split in splits)
    return ImageData("cifar10", splits[0].classes, train, test)


def _folder(name: str, root: Path, suffixes: Sequence[str]) -> ImageData:
    splits = {path.name.lower(): path for path in sorted(root.glob("*")) if path.is_dir()}
    test = next((splits[name] for name in _TEST_FOLDERS if name in splits), None)
    if "train" not in splits or test is None:
        inner = next((path for path in splits.values() if (path / "train").is_dir()), None)
        state = "lacks them" if root.is_dir() else "is a file; unpack it" if root.exists() else "does not exist"
        raise DlDepthError(
            "--data takes cifar10, or a folder with train/ and test/ (or val/) that hold a folder for each class. "
            f"{name} {state}.{f' Did you mean {inner}?' if inner else ''}"
        )
    skipped: list[Path] = []
    by_split = [_images_by_class(split, suffixes, skipped) for split in (splits["train"], test)]
    classes = sorted(by_split[0])
    if len(classes) < 2 or not by_split[1]:
        needed = f"{test} needs images" if len(classes) > 1 else f"{splits['train']} needs at least two classes"
        raise DlDepthError(f"{needed}, in a folder for each class ({listed(suffixes, 'or')}).")
    if unknown := sorted(by_split[1].keys() - by_split[0].keys()):
        raise DlDepthError(
            f"{test} has classes that {splits['train']} lacks: {listed(unknown)}. Name the folders alike."
        )
    samples = (
        [Sample(file, label) for label, kind in enumerate(classes) for file in files.get(kind, ())]
        for files in by_split
    )
    return ImageData(name, classes, next(samples), next(samples), skipped)


def _images_by_class(split: Path, suffixes: Sequence[str], skipped: list[Path]) -> dict[str, list[Path]]:
    found: dict[str, list[Path]] = defaultdict(list)
    for folder, inner, names in os.walk(split, followlinks=True):
        inner[:] = sorted(name for name in inner if not name.startswith((".", "__MACOSX")))
        for file in (Path(folder, name) for name in sorted(names) if not name.startswith(".")):
            is_sample = file.suffix.lower() in suffixes and file.parent != split
            (found[file.relative_to(split).parts[0]] if is_sample else skipped).append(file)
    return found


def _limited(samples: list[Sample], limit: int | None) -> list[Sample]:
    if limit is None or limit >= len(samples):
        return samples
    by_label = grouped(random.Random(0).sample(samples, len(samples)), lambda sample: sample.label)
    in_turn = itertools.chain.from_iterable(itertools.zip_longest(*(by_label[label] for label in sorted(by_label))))
    return [sample for sample in in_turn if sample is not None][:limit]


def _open(image: Any) -> Any:
    """As a viewer shows it: upright, and on white where it is transparent."""
    from PIL import Image, ImageOps

    try:
        with Image.open(image) if isinstance(image, Path) else Image.fromarray(image) as stored:
            if stored.mode in ("I", "F"):
                raise ValueError("its pixels have 32 bits, and no known range")
            opened = ImageOps.exif_transpose(stored)
            # PIL would clip 16-bit pixels to white.
            scaled = Image.fromarray((np.asarray(opened) >> 8).astype(np.uint8)) if "16" in opened.mode else opened
            if scaled.has_transparency_data:
                scaled = Image.alpha_composite(Image.new("RGBA", scaled.size, "white"), scaled.convert("RGBA"))
            return scaled.convert("RGB")
    except Exception as error:
        raise DlDepthError(f"Cannot read the image {image} ({error}). Remove or replace it.") from error


def check_images(data: ImageData, progress: Progress) -> str:
    """Decodes every image, so that a bad one is named before training. Returns a digest of them all."""

    def digest_of(sample: Sample) -> bytes:
        return hashlib.sha256(b"%d:" % sample.label + _open(sample.image).tobytes()).digest()

    samples, digest = data.train + data.test, hashlib.sha256(b"%d" % len(data.train))
    with ThreadPoolExecutor() as pool:
        for start in range(0, len(samples), 1024):
            progress("Checking the images", start, len(samples))
            digest.update(b"".join(pool.map(digest_of, samples[start : start + 1024])))
    return digest.hexdigest()[:16]


def image_size(model: str, inputs: Sequence[Input]) -> Shape:
    if len(inputs) != 1 or len(inputs[0].shape) != 4 or inputs[0].shape[1] not in (1, 3):
        raise DlDepthError(
            f"{model} takes {listed(map(str, inputs))}, but images need one input of 1 or 3 channels, like 1x3x32x32."
        )
    return inputs[0].shape[1:]


class Images(torch.utils.data.Dataset):
    """Samples scaled bilinearly to a model's input, still as bytes."""

    def __init__(self, samples: list[Sample], size: Shape) -> None:
        self.samples, self.size = samples, size

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        from PIL import Image
        from torchvision.transforms.functional import pil_to_tensor

        channels, height, width = self.size
        image = _open(self.samples[index].image).resize((width, height), Image.Resampling.BILINEAR)
        return pil_to_tensor(image if channels == 3 else image.convert("L")), self.samples[index].label

    def sample(self, count: int, seed: int) -> tuple[torch.Tensor, torch.Tensor]:
        """One fixed batch, ready for a model."""
        order = random.Random(seed).sample(range(len(self)), min(count, len(self)))
        images, labels = torch.utils.data.default_collate([self[index] for index in order])
        return normalised(images), labels


def normalised(images: torch.Tensor) -> torch.Tensor:
    return images.float().div_(255).sub_(_MEAN).div_(_DEVIATION)


def augmented(images: torch.Tensor, padding: int, flip: bool) -> torch.Tensor:
    """Random crops and flips. They are drawn here and not in the workers, so their number changes no result."""
    count, _, height, width = images.shape
    corners = torch.randint(2 * padding + 1, (count, 2)).tolist()
    flips = (torch.rand(count) < 0.5 * flip).tolist()
    padded = F.pad(images, (padding,) * 4)
    crops = (
        image[:, top : top + height, left : left + width] for image, (top, left) in zip(padded, corners, strict=True)
    )
    return torch.stack([crop.flip(-1) if flipped else crop for crop, flipped in zip(crops, flips, strict=True)])
