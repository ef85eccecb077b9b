"""Conversion, into prepared/, of the benchmarks that need more than a remapping of label values."""

import io
import json
import re
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePath
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from pycocotools import mask as coco_mask

from eovsam.data.datasets.label_maps import IGNORE_INDEX, LabelEncoding
from eovsam.data.datasets.layouts import INCOMPLETE_MARKER_NAME
from eovsam.data.datasets.segmentation import to_rle
from eovsam.data.datasets.sources import format_instructions
from eovsam.data.io.images import pack_colors
from eovsam.errors import InputError
from eovsam.structures.vocabulary import load_label_table
from eovsam.utils.atomic_files import write_atomically
from eovsam.utils.concurrency import map_with_prefetch
from eovsam.utils.progress import track_progress
from eovsam.utils.tile_grid import compute_tile_starts

ConversionTask = Callable[[], None]
TILE_STRIDE_PIXELS = 512
POTSDAM_VAL_KEYS = {f"{row}_{column}" for row in (2, 3, 4, 5, 6) for column in (13, 14)} | {
    "4_15",
    "5_15",
    "6_15",
    "7_13",
}
VAIHINGEN_TRAIN_AREAS = {1, 3, 5, 7, 11, 13, 15, 17, 21, 23, 26, 28, 30, 32, 34, 37}


@dataclass(frozen=True)
class DownloadedImage:
    """An image file, or a member of a zip archive that is read without extraction.

    Attributes:
        path: The image file or the archive.
        member: The name within the archive; empty for a plain file.
    """

    path: PurePath
    member: str = ""

    @property
    def full_path(self) -> PurePath:
        """`path`, followed by `member` if there is one."""
        return self.path / self.member

    def read_pixels(self) -> NDArray[np.uint8]:
        """Decode the image.

        Returns:
            [H, W, 3] RGB pixels.

        Raises:
            InputError: If the file or the archive is unreadable.
        """
        try:
            if not self.member:
                return np.asarray(Image.open(Path(self.path)).convert("RGB"))
            with zipfile.ZipFile(self.path) as archive:
                return np.asarray(Image.open(io.BytesIO(archive.read(self.member))).convert("RGB"))
        except (OSError, zipfile.BadZipFile) as error:
            raise InputError(f"Cannot read {self.full_path}: {error}") from error


def index_by_key(files: Iterable[DownloadedImage], pattern: str) -> dict[str, DownloadedImage]:
    """Select the files whose path ends with a pattern.

    Args:
        files: The candidates.
        pattern: Regular expression with one group. It uses forward slashes on every platform.

    Returns:
        The matching files, keyed by that group.
    """
    regex = re.compile(f"/{pattern}$")
    return {match[1]: file for file in files if (match := regex.search(file.full_path.as_posix()))}


def _find_pairs(
    directory: Path, image_pattern: str, label_pattern: str
) -> Iterator[tuple[str, DownloadedImage, DownloadedImage]]:
    """Yield (key, image, labels) for each label file under `directory`, in zip archives too."""
    files = []
    for path in sorted(directory.rglob("*")):
        if path.suffix != ".zip":
            files.append(DownloadedImage(path))
        elif not zipfile.is_zipfile(path):
            raise InputError(f"{path} is truncated. Download it again.")
        else:
            with zipfile.ZipFile(path) as archive:
                files += [DownloadedImage(path, member) for member in archive.namelist()]
    images = index_by_key(files, image_pattern)
    for key, labels in index_by_key(files, label_pattern).items():
        if key not in images:
            raise InputError(f"{labels.full_path} has no image under {directory}.")
        yield key, images[key], labels


def _save_image(pixels: NDArray, path: Path) -> None:
    with write_atomically(path) as temporary_path:
        image_format = "JPEG" if path.suffix == ".jpg" else "PNG"
        Image.fromarray(pixels).save(temporary_path, image_format, quality=95, compress_level=1)


def _to_class_indices(encoding: LabelEncoding, values: NDArray, dtype: type = np.uint8) -> NDArray:
    """Map [H, W] values to class indices. Ignored pixels get the maximum value of `dtype`."""
    annotation = encoding.decode_labels(values, Path())
    return np.append(IGNORE_INDEX, annotation.classes).astype(dtype)[annotation.segment_map]


def _decode_aerial_labels(name: str, colors: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Map [H, W, 3] label colors of the benchmark `name` to [H, W] class indices."""
    class_colors = [
        int.from_bytes(bytes.fromhex(row["raw_id"][1:]), "little") for row in load_label_table(name)
    ]
    if name == "isaid":
        encoding = LabelEncoding.from_class_values(class_colors, default_index=0)
        return _to_class_indices(encoding, pack_colors(colors))
    # ISPRS channels are 0 or 255, but only approximately so in Potsdam's 4_12 and 6_7.
    thresholded = (colors >= 128) * np.uint8(255)
    encoding = LabelEncoding.from_class_values(class_colors, default_index=IGNORE_INDEX)
    return _to_class_indices(encoding, pack_colors(thresholded))


def _write_tiles(
    name: str,
    output_directory: Path,
    split: str,
    key: str,
    image: DownloadedImage,
    labels: DownloadedImage,
) -> None:
    done_marker = output_directory / "done" / f"{split}_{key}"
    if done_marker.exists():
        return
    pixels = image.read_pixels()
    classes = _decode_aerial_labels(name, labels.read_pixels())
    if pixels.shape[:2] != classes.shape:
        raise InputError(
            f"{image.full_path} has shape {pixels.shape[:2]}, but its labels have shape "
            f"{classes.shape}."
        )
    tile_size = 896 if name == "isaid" else 512
    if name == "isaid":
        padding = [(0, max(tile_size - side, 0)) for side in classes.shape]
        pixels = np.pad(pixels, [*padding, (0, 0)])
        classes = np.pad(classes, padding, constant_values=255)
    for y in compute_tile_starts(classes.shape[0], tile_size, TILE_STRIDE_PIXELS):
        for x in compute_tile_starts(classes.shape[1], tile_size, TILE_STRIDE_PIXELS):
            for subdirectory, array in (("images", pixels), ("labels", classes)):
                _save_image(
                    array[y : y + tile_size, x : x + tile_size],
                    output_directory / subdirectory / split / f"{key}_{x}_{y}.png",
                )
    done_marker.parent.mkdir(exist_ok=True)
    done_marker.touch()


def _list_potsdam_tasks(directory: Path, output_directory: Path) -> Iterator[ConversionTask]:
    stem = r"top_potsdam_(\d+_\d+)"
    patterns = stem + r"_RGB\.tif", stem + r"_label_noBoundary\.tif"
    for key, *files in _find_pairs(directory, *patterns):
        split = "val" if key in POTSDAM_VAL_KEYS else "train"
        yield partial(_write_tiles, "potsdam", output_directory, split, key, *files)


def _list_vaihingen_tasks(directory: Path, output_directory: Path) -> Iterator[ConversionTask]:
    stem = r"top_mosaic_09cm_area(\d+)"
    for key, *files in _find_pairs(directory, rf"top/{stem}\.tif", stem + r"_noBoundary\.tif"):
        if key != "9":
            split = "train" if int(key) in VAIHINGEN_TRAIN_AREAS else "val"
            yield partial(_write_tiles, "vaihingen", output_directory, split, key, *files)


def _list_isaid_tasks(directory: Path, output_directory: Path) -> Iterator[ConversionTask]:
    patterns = r"(P\d+)\.png", r"(P\d+)_instance_color_RGB\.png"
    for split in ("train", "val"):
        for key, *files in _find_pairs(directory / split, *patterns):
            yield partial(_write_tiles, "isaid", output_directory, split, key, *files)


def _downscale_pair(
    pixels: NDArray, labels: NDArray, short_side: int = 512
) -> tuple[NDArray, NDArray]:
    """Resize as OpenCV did for the published scores: no antialiasing, and nearest by floor."""
    if min(labels.shape) <= short_side:
        return pixels, labels
    height, width = labels.shape
    scale = short_side / min(height, width)
    new_height, new_width = round(height * scale), round(width * scale)
    matrix = width / new_width, 0, 0, 0, height / new_height, 0
    resized = Image.fromarray(pixels).transform(
        (new_width, new_height), Image.Transform.AFFINE, matrix, Image.Resampling.BILINEAR
    )
    rows = np.arange(new_height) * height // new_height
    columns = np.arange(new_width) * width // new_width
    return np.asarray(resized), labels[np.ix_(rows, columns)]


def _write_ade_pair(
    output_directory: Path,
    encoding: LabelEncoding,
    key: str,
    image: DownloadedImage,
    labels: DownloadedImage,
) -> None:
    split = "val" if key.startswith("ADE_val_") else "train"
    if (label_path := output_directory / "labels" / split / f"{key}.png").exists():
        return
    pixels, red_green = _downscale_pair(
        image.read_pixels(), labels.read_pixels()[..., :2].copy().view("<u2")[..., 0]
    )
    raw_ids = (red_green & 255) // 10 * 256 + (red_green >> 8)  # R // 10 * 256 + G
    _save_image(pixels, output_directory / "images" / split / f"{key}.jpg")
    _save_image(_to_class_indices(encoding, raw_ids, np.uint16), label_path)


def _list_ade20k_847_tasks(directory: Path, output_directory: Path) -> Iterator[ConversionTask]:
    raw_ids = (int(row["raw_id"]) for row in load_label_table("ade20k_847"))
    encoding = LabelEncoding.from_class_values(raw_ids, default_index=IGNORE_INDEX)
    for pair in _find_pairs(directory / "images", r"(ADE_\w+)\.jpg", r"(ADE_\w+)_seg\.png"):
        yield partial(_write_ade_pair, output_directory, encoding, *pair)


def _write_context_labels(
    label_path: Path, shape: tuple[int, int], regions: list[tuple[int, Any]]
) -> None:
    if not label_path.exists():
        classes = np.zeros(shape, np.uint8)
        for class_index, segmentation in regions:
            classes[coco_mask.decode(to_rle(segmentation, *shape)) > 0] = class_index
        _save_image(classes, label_path)


def _list_pascal_context_tasks(json_path: Path, output_directory: Path) -> Iterator[ConversionTask]:
    """Yield a task per 60-class label map in the Detail API's file, then write the split lists."""
    content = json.loads(json_path.read_bytes())
    regions = defaultdict(list)
    stems_by_split = defaultdict(list)
    class_indices = {row["raw_id"]: k for k, row in enumerate(load_label_table("pascal_context60"))}
    for entry in content["annos_segmentation"]:
        regions[entry["image_id"]].append(
            (class_indices.get(str(entry["category_id"]), 0), entry["segmentation"])
        )
    for image in content["images"]:
        stem = Path(image["file_name"]).stem
        shape = image["height"], image["width"]
        if image["phase"] in ("train", "val"):
            stems_by_split[image["phase"]].append(stem)
            label_path = output_directory / "labels" / image["phase"] / f"{stem}.png"
            yield partial(_write_context_labels, label_path, shape, regions[image["image_id"]])
    for split, stems in stems_by_split.items():
        with write_atomically(output_directory / f"{split}.txt") as temporary_path:
            temporary_path.write_text("\n".join(stems))


# For each name: the possible locations of the download, and the function that lists its tasks.
CONVERSIONS: dict[str, tuple[tuple[str, ...], Callable[[Path, Path], Iterator[ConversionTask]]]] = {
    "ade20k_847": (("ADE20K_2021_17_01", "ade/ADE20K_2021_17_01"), _list_ade20k_847_tasks),
    "pascal_context": (("VOCdevkit/VOC2010/trainval_merged.json",), _list_pascal_context_tasks),
    "potsdam": (("potsdam",), _list_potsdam_tasks),
    "vaihingen": (("vaihingen",), _list_vaihingen_tasks),
    "isaid": (("iSAID",), _list_isaid_tasks),
}


def prepare_dataset(name: str, root: Path, thread_count: int = 0) -> Path:
    """Convert a download. A rerun resumes the conversion; incomplete output is never read.

    Args:
        name: A key of `CONVERSIONS`.
        root: The datasets root.
        thread_count: Number of worker threads, or 0 for the default.

    Returns:
        The output directory, `root/prepared/name`.

    Raises:
        InputError: If the download is missing or invalid.
    """
    locations, list_tasks = CONVERSIONS[name]
    source = next((root / location for location in locations if (root / location).exists()), None)
    output_directory = root / "prepared" / name
    try:
        tasks = list(list_tasks(source, output_directory)) if source else []
    except (KeyError, json.JSONDecodeError) as error:
        raise InputError(f"{source} is not the expected file: {error!r}") from error
    if not tasks:
        raise InputError(
            f"The download is not at {root / locations[0]}. {format_instructions(name, root)}"
        )
    output_directory.mkdir(parents=True, exist_ok=True)
    (output_directory / INCOMPLETE_MARKER_NAME).touch()
    for _ in track_progress(
        map_with_prefetch(lambda task: task(), tasks, thread_count), name, len(tasks)
    ):
        pass
    (output_directory / INCOMPLETE_MARKER_NAME).unlink()
    return output_directory
