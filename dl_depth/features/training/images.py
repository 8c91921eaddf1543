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
_PIXEL_MEAN = 0.5
_PIXEL_DEVIATION = 0.25
_IMAGES_AT_A_TIME = 1024  # that are checked between two reports of progress


class Sample(NamedTuple):
    image: Any  # a path, or an array of pixels
    label: int


class ImageData(NamedTuple):
    """A data set. Each sample's label is a place in `classes`."""

    name: str
    classes: list[str]
    train: list[Sample]
    test: list[Sample]
    skipped: Sequence[Path] = ()  # files that are not images

    def batch_for(
        self, model: str, inputs: Sequence[Input], count: int, seed: int
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns training images at the size of this model's input, and their labels."""
        return Images(self.train, image_size(model, inputs)).fixed_batch(count, seed)


def find_data(name: str, limit: int | None = None) -> ImageData:
    """Returns CIFAR-10, or the images in the folder of this name.

    With `limit`, each split is cut to that many images, evenly over the classes and the same every time.
    """
    datasets = import_extra("torchvision.datasets", "torchvision")
    root = Path(name).expanduser()
    if name.lower().replace("-", "") == "cifar10" and not root.is_dir():
        data = _load_cifar10(datasets)
    else:
        data = _read_folder(name, root, (*datasets.folder.IMG_EXTENSIONS, ".gif", ".jfif"))
    return data._replace(train=_balanced_subset(data.train, limit), test=_balanced_subset(data.test, limit))


def _load_cifar10(datasets: Any) -> ImageData:
    cache = Path(torch.hub.get_dir()).parent / "datasets"
    try:
        train = datasets.CIFAR10(cache, train=True, download=True)
        test = datasets.CIFAR10(cache, train=False, download=True)
    except (OSError, RuntimeError) as error:
        raise DlDepthError(
            f"Cannot download CIFAR-10 into {cache}: {error}. Check the network, or pass a folder of images."
        ) from error
    train_samples = list(map(Sample, train.data, train.targets))
    test_samples = list(map(Sample, test.data, test.targets))
    return ImageData("cifar10", train.classes, train_samples, test_samples)


def _read_folder(name: str, root: Path, suffixes: Sequence[str]) -> ImageData:
    """Lists the images under `root`, which has a folder for each split, with a folder for each class inside."""
    train_folder, test_folder = _find_splits(name, root)
    train_files, train_strays = _files_by_class(train_folder, suffixes)
    test_files, test_strays = _files_by_class(test_folder, suffixes)
    classes = sorted(train_files)
    layout = f"in a folder for each class ({listed(suffixes, 'or')})"
    if len(classes) < 2:
        raise DlDepthError(f"{train_folder} needs at least two classes, {layout}.")
    if not test_files:
        raise DlDepthError(f"{test_folder} needs images, {layout}.")
    if unknown := sorted(test_files.keys() - train_files.keys()):
        raise DlDepthError(
            f"{test_folder} has classes that {train_folder} lacks: {listed(unknown)}. Name the folders alike."
        )

    def samples_of(files: dict[str, list[Path]]) -> list[Sample]:
        return [Sample(file, label) for label, class_name in enumerate(classes) for file in files.get(class_name, ())]

    return ImageData(name, classes, samples_of(train_files), samples_of(test_files), train_strays + test_strays)


def _find_splits(name: str, root: Path) -> tuple[Path, Path]:
    """Returns the folders of the training and test images, or raises an error that says what `root` lacks."""
    folders = {path.name.lower(): path for path in sorted(root.glob("*")) if path.is_dir()}
    test_folder = next((folders[usual] for usual in _TEST_FOLDERS if usual in folders), None)
    if "train" in folders and test_folder is not None:
        return folders["train"], test_folder
    if root.is_dir():
        fault = "lacks them"
    elif root.exists():
        fault = "is a file; unpack it"
    else:
        fault = "does not exist"
    nested = next((folder for folder in folders.values() if (folder / "train").is_dir()), None)
    hint = f" Did you mean {nested}?" if nested else ""
    raise DlDepthError(
        "--data takes cifar10, or a folder with train/ and test/ (or val/) that hold a folder for each class. "
        f"{name} {fault}.{hint}"
    )


def _files_by_class(split: Path, suffixes: Sequence[str]) -> tuple[dict[str, list[Path]], list[Path]]:
    """Returns the images of each class, and the stray files. Hidden files are in neither."""
    images: dict[str, list[Path]] = defaultdict(list)
    strays = []
    for folder, subfolders, names in os.walk(split, followlinks=True):
        subfolders[:] = sorted(name for name in subfolders if not name.startswith((".", "__MACOSX")))
        for name in sorted(names):
            if name.startswith("."):
                continue
            file = Path(folder, name)
            if file.suffix.lower() in suffixes and file.parent != split:
                images[file.relative_to(split).parts[0]].append(file)
            else:
                strays.append(file)
    return images, strays


def _balanced_subset(samples: list[Sample], limit: int | None) -> list[Sample]:
    """Returns up to `limit` samples, taking one from each class in turn after a fixed shuffle."""
    if limit is None or limit >= len(samples):
        return samples
    shuffled = random.Random(0).sample(samples, len(samples))
    by_label = grouped(shuffled, lambda sample: sample.label)
    rounds = itertools.zip_longest(*(by_label[label] for label in sorted(by_label)))
    return [sample for one_of_each in rounds for sample in one_of_each if sample is not None][:limit]


def _decode(image: Any) -> Any:
    """Returns a PIL image in RGB, as a viewer shows it: upright, and on white where it is transparent."""
    from PIL import Image, ImageOps

    try:
        with Image.open(image) if isinstance(image, Path) else Image.fromarray(image) as stored:
            if stored.mode in ("I", "F"):
                raise ValueError("its pixels have 32 bits, and no known range")
            picture = ImageOps.exif_transpose(stored)
            if "16" in picture.mode:  # PIL would clip 16-bit pixels to white
                picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
            if picture.has_transparency_data:
                picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
            return picture.convert("RGB")
    except Exception as error:
        raise DlDepthError(f"Cannot read the image {image} ({error}). Remove or replace it.") from error


def check_images(data: ImageData, progress: Progress) -> str:
    """Decodes every image, so that a bad one is named before training. Returns a digest of them all."""

    def digest_of(sample: Sample) -> bytes:
        return hashlib.sha256(b"%d:" % sample.label + _decode(sample.image).tobytes()).digest()

    samples = data.train + data.test
    digest = hashlib.sha256(b"%d" % len(data.train))
    with ThreadPoolExecutor() as pool:
        for start in range(0, len(samples), _IMAGES_AT_A_TIME):
            progress("Checking the images", start, len(samples))
            digest.update(b"".join(pool.map(digest_of, samples[start : start + _IMAGES_AT_A_TIME])))
    return digest.hexdigest()[:16]


def image_size(model: str, inputs: Sequence[Input]) -> Shape:
    """Returns the channels, height and width that a model takes. Raises if its input is no batch of images."""
    if len(inputs) != 1 or len(inputs[0].shape) != 4 or inputs[0].shape[1] not in (1, 3):
        raise DlDepthError(
            f"{model} takes {listed(map(str, inputs))}, but images need one input of 1 or 3 channels, like 1x3x32x32."
        )
    return inputs[0].shape[1:]


class Images(torch.utils.data.Dataset):
    """Samples scaled bilinearly to a model's input, still as bytes."""

    def __init__(self, samples: list[Sample], size: Shape) -> None:
        self.samples = samples
        self.size = size

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        from PIL import Image
        from torchvision.transforms.functional import pil_to_tensor

        channels, height, width = self.size
        image = _decode(self.samples[index].image).resize((width, height), Image.Resampling.BILINEAR)
        return pil_to_tensor(image if channels == 3 else image.convert("L")), self.samples[index].label

    def fixed_batch(self, count: int, seed: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns normalised images and their labels, the same ones for the same seed."""
        order = random.Random(seed).sample(range(len(self)), min(count, len(self)))
        images, labels = torch.utils.data.default_collate([self[index] for index in order])
        return normalise(images), labels


def normalise(images: torch.Tensor) -> torch.Tensor:
    """Maps bytes to floats from -2 to 2."""
    return images.float().div_(255).sub_(_PIXEL_MEAN).div_(_PIXEL_DEVIATION)


def augment(images: torch.Tensor, padding: int, flip: bool) -> torch.Tensor:
    """Returns a random crop of each padded image, and with `flip` mirrors half of them.

    The draws are made here and not in the loader's workers, so that their number changes no result.
    """
    count, _, height, width = images.shape
    corners = torch.randint(2 * padding + 1, (count, 2)).tolist()
    chance_of_a_flip = 0.5 if flip else 0.0
    flips = (torch.rand(count) < chance_of_a_flip).tolist()
    padded = F.pad(images, (padding,) * 4)
    crops = []
    for image, (top, left), is_flipped in zip(padded, corners, flips, strict=True):
        crop = image[:, top : top + height, left : left + width]
        crops.append(crop.flip(-1) if is_flipped else crop)
    return torch.stack(crops)
