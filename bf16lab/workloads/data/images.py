"""A folder of images, flat or with a subfolder for each class as ImageNet has."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from bf16lab.workloads.batch import Batch
from bf16lab.workloads.options import LoadOptions

SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".webp", ".avif", ".tif", ".tiff")
_SPLITS = ("val", "valid", "validation", "test", "train")
_HIDDEN = (".", "__MACOSX", "@eaDir")  # The last holds a Synology drive's thumbnails.
_LOOSE = -1  # In place of a class folder's index.


def centre_crop(
    image: Image.Image,
    size: int = 224,
    share: float = 0.875,
    mean: Sequence[float] = (0.485, 0.456, 0.406),
    std: Sequence[float] = (0.229, 0.224, 0.225),
) -> Tensor:
    """The central square that spans `share` of the shorter side, resized and normalized."""
    half = min(image.size) * share / 2
    x, y = image.width / 2, image.height / 2
    square = image.resize((size, size), Image.Resampling.BICUBIC, (x - half, y - half, x + half, y + half))
    pixels = torch.tensor(np.asarray(square)) / 255
    return ((pixels - torch.tensor(mean)) / torch.tensor(std)).permute(2, 0, 1).contiguous()


def image_batches(
    options: LoadOptions,
    prepare: Callable[[Image.Image], Tensor],
    classes: int | None,
    names: Mapping[str, int] | None = None,
) -> tuple[list[Batch], list[str]]:
    """Batches, with labels only where the folders determine them, and notes. `names` are the model's labels."""
    wanted = options.batch * options.batches
    labels: list[int] = []
    if options.data is None:
        pixels = [prepare(image) for image in islice(_photo_crops(), wanted)]
        notes = ["The inputs are crops of scikit-learn's two sample photos."]
    else:
        folders, files = _choose(options.data, wanted)
        if len(files) < options.batch:
            raise ValueError(f"{options.data} has {len(files)} images, too few for batch={options.batch}.")
        pixels = [prepare(_open(path)) for _, path in files]
        notes = []
        known = {_plain(name): index for name, index in (names or {}).items()}
        if files[0][0] == _LOOSE:
            if folders and classes:
                notes = [f"No accuracy: {folders[0].parent.name} has images outside its subfolders."]
        elif all(_plain(folder.name) in known for folder in folders):
            labels = [known[_plain(folders[index].name)] for index, _ in files]
        elif len(folders) == classes and all(f.name[0] == "n" and f.name[1:].isdigit() for f in folders):
            labels = [index for index, _ in files]  # ImageNet numbers its classes by sorted WordNet id.
        elif folders and all(
            folder.name.isdigit() and int(folder.name) < (classes or 0) for folder in folders
        ):
            labels = [int(folders[index].name) for index, _ in files]
        elif folders and classes:
            notes = [f"No accuracy: the {len(folders)} subfolders do not name the model's {classes} classes."]
    batches = []
    for start in range(0, len(pixels) - options.batch + 1, options.batch):
        part = slice(start, start + options.batch)
        if len({image.shape for image in pixels[part]}) > 1:
            raise ValueError("This model keeps each image's proportions, and they differ. Use batch=1.")
        batches.append(
            Batch((torch.stack(pixels[part]),), target=torch.tensor(labels[part]) if labels else None)
        )
    return batches, notes


def _plain(label: str) -> str:
    return label.casefold().replace("_", " ")


def _is_image(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES and path.is_file()


def _visible(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not path.name.startswith(_HIDDEN))


def _images_in(folder: Path) -> Iterator[Path]:
    for path in _visible(folder):
        if _is_image(path):
            yield path
        elif path.is_dir():
            yield from _images_in(path)


def _choose(root: Path, wanted: int) -> tuple[list[Path], list[tuple[int, Path]]]:
    """The class folders, if any, and images with their folder's index, taken from each folder in turn."""
    if not root.is_dir():
        raise ValueError(f"{root} is a file, and this model needs a folder of images.")
    entries = _visible(root)
    folders = [path for path in entries if path.is_dir()]
    splits = {folder.name.lower(): folder for folder in folders}
    for name in _SPLITS:
        if name in splits and any(_images_in(splits[name])):
            return _choose(splits[name], wanted)
    if any(map(_is_image, entries)):
        return folders, [(_LOOSE, path) for path in islice(_images_in(root), wanted)]
    if len(folders) == 1 and sum(path.is_dir() for path in _visible(folders[0])) > 1:
        return _choose(folders[0], wanted)  # The extra level that unpacking an archive leaves.
    # A folder is listed only when its turn comes, so a few batches do not walk all of ImageNet.
    queue = deque((index, _images_in(folder)) for index, folder in enumerate(folders))
    files: list[tuple[int, Path]] = []
    while queue and len(files) < wanted:
        index, images = queue.popleft()
        if path := next(images, None):
            files.append((index, path))
            queue.append((index, images))
    if not files:
        raise ValueError(f"{root} holds no images ({', '.join(SUFFIXES)}).")
    return folders, files


def _open(path: Path) -> Image.Image:
    try:
        with Image.open(path) as stored:
            image = ImageOps.exif_transpose(stored)
    except (OSError, Image.DecompressionBombError) as error:
        raise ValueError(f"{path} is not a readable image: {error}") from None
    if image.mode.startswith("I;16"):  # Converting would clip these, not scale them.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.mode in ("I", "F"):
        raise ValueError(f"{path} has signed or 32-bit pixels of unknown range. Save it with 8 or 16 bits.")
    if image.has_transparency_data:  # Converting would show whatever colour is stored under a clear pixel.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _photo_crops() -> Iterator[Image.Image]:
    """The two photos whole, then random crops of them without end."""
    from sklearn.datasets import load_sample_images

    photos = [Image.fromarray(array) for array in load_sample_images().images]
    yield from photos
    while True:
        for photo in photos:
            x, y = (int(torch.randint(side // 3, ())) for side in photo.size)
            yield photo.crop((x, y, x + photo.width * 2 // 3, y + photo.height * 2 // 3))
