"""Descriptions of where a benchmark's files are under the datasets root.

Paths are templates: `{s}` is train or val, `{S}` Train or Val, and `{d}` training or validation.
Any other field matches part of a path component, and `{digits}` matches only digits.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path, PurePath
from typing import Literal

from eovsam.data.dataset import DatasetRecord
from eovsam.data.datasets.coco import PanopticRecord, read_coco
from eovsam.data.datasets.instance_maps import (
    AdeInstanceRecord,
    CityscapesRecord,
    PanopticSemanticRecord,
)
from eovsam.data.datasets.label_maps import IGNORE_INDEX, LabelEncoding, LabelMapRecord
from eovsam.errors import InputError
from eovsam.structures.vocabulary import load_label_table

TEMPLATE_FIELD_PATTERN = re.compile(r"\{(\w+)\}")
INCOMPLETE_MARKER_NAME = "unfinished"  # in a directory under prepared/ that is still being written


def match_template(template: str, paths: Iterable[PurePath]) -> list[dict[str, str]]:
    """Extract template fields from paths.

    Args:
        template: Path template with forward slashes.
        paths: Relative paths.

    Returns:
        The field values of each matching path, in the same order on every platform.
    """
    escaped = re.escape(template).replace(r"\{digits\}", r"(?P<digits>\d+)")
    pattern = re.compile(re.sub(r"\\\{(\w+)\\\}", r"(?P<\1>[^/.][^/]*)", escaped))
    names = sorted(path.as_posix() for path in paths)
    return [match.groupdict() for match in map(pattern.fullmatch, names) if match]


@dataclass(frozen=True)
class SplitLocator:
    """Resolves path templates for one split of a benchmark.

    Attributes:
        root: The datasets root.
        split: "train" or "val".
        vocabulary: Name of the benchmark's built-in vocabulary.
    """

    root: Path
    split: str
    vocabulary: str

    def fill_split(self, template: str) -> str:
        """Substitute the split fields `{s}`, `{S}` and `{d}`.

        Args:
            template: Path template.

        Returns:
            The template, with its other fields unchanged.
        """
        long_name = {"train": "training", "val": "validation"}[self.split]
        return (
            template.replace("{s}", self.split)
            .replace("{S}", self.split.title())
            .replace("{d}", long_name)
        )

    def resolve_path(self, template: str) -> Path:
        """Resolve a template against the datasets root.

        Args:
            template: Path template that has only split fields.

        Returns:
            The path under `root`.
        """
        return self.root / self.fill_split(template)

    def find_pairs(
        self, label_template: str, image_template: str, split_file: str | None = None
    ) -> Iterator[tuple[Path, Path]]:
        """Pair each label file with its image. An incompletely prepared dataset has no pairs.

        Args:
            label_template: Path template of the label files.
            image_template: Path template of the images, with the same fields.
            split_file: Path template of a list of values for `{n}`. By default, all label files
                that match are used.

        Yields:
            (image path, label path).
        """
        labels, images = self.fill_split(label_template), self.fill_split(image_template)
        if (self.root.joinpath(*Path(labels).parts[:2]) / INCOMPLETE_MARKER_NAME).exists():
            return
        if split_file:
            split_path = self.resolve_path(split_file)
            has_files = split_path.exists() and (self.root / labels).parent.is_dir()
            stems = split_path.read_text("utf-8-sig").split() if has_files else []
            matches = [{"n": stem} for stem in stems]
        else:
            paths = self.root.glob(TEMPLATE_FIELD_PATTERN.sub("*", labels))
            matches = match_template(labels, (path.relative_to(self.root) for path in paths))
        for fields in matches:
            yield self.root / images.format(**fields), self.root / labels.format(**fields)


@dataclass(frozen=True)
class LabelMapLayout:
    """A semantic benchmark with one label map per image.

    Attributes:
        labels: Path template of the label maps.
        images: Path template of the images.
        encoding: The pixel values. "raw": the official download's ids. "train": class indices.
            "shifted": class indices plus 1, with 0 ignored.
        split_file: Path template of the file that lists the split's stems.
        ignore_unlisted_values: Whether "raw" values without a class are ignored, not rejected.
    """

    labels: str
    images: str
    encoding: Literal["raw", "train", "shifted"] = "train"
    split_file: str | None = None
    ignore_unlisted_values: bool = False

    def _build_encoding(self, vocabulary: str) -> LabelEncoding:
        raw_ids = [row["raw_id"] for row in load_label_table(vocabulary)]
        if self.encoding == "train":
            return LabelEncoding.from_class_values(range(len(raw_ids)), (255, 65535))
        if self.encoding == "shifted":
            return LabelEncoding.from_class_values(range(1, len(raw_ids) + 1), (0, 255))
        if "other" in raw_ids:  # this class takes every value that no other class has
            values = (-1 if raw_id == "other" else int(raw_id) for raw_id in raw_ids)
            return LabelEncoding.from_class_values(values, default_index=raw_ids.index("other"))
        default_index = IGNORE_INDEX if self.ignore_unlisted_values else None
        return LabelEncoding.from_class_values(map(int, raw_ids), (0, 255), default_index)

    def build_record_factory(self, locator: SplitLocator) -> Callable[[Path], DatasetRecord]:
        """Prepare to look up the semantic labels of images that another layout lists.

        Args:
            locator: The split to read.

        Returns:
            A function from an image path to its semantic record, matched by stem.
        """
        encoding = self._build_encoding(locator.vocabulary)
        template = locator.fill_split(self.labels)
        return lambda image_path: LabelMapRecord(
            image_path, locator.root / template.format(n=image_path.stem), encoding
        )

    def find_records(self, locator: SplitLocator) -> list[DatasetRecord]:
        """List a split's records.

        Args:
            locator: The split to read.

        Returns:
            One record per label map; empty if the files do not have this layout.
        """
        encoding = self._build_encoding(locator.vocabulary)
        return [
            LabelMapRecord(*pair, encoding)
            for pair in locator.find_pairs(self.labels, self.images, self.split_file)
        ]


@dataclass(frozen=True)
class InstanceMapLayout:
    """An instance or panoptic benchmark with one instance PNG per image.

    Attributes:
        labels: Path template of the instance PNGs.
        images: Path template of the images.
        record_type: The class that decodes the PNGs.
        stuff: For ADE20K panoptic, the semantic labels that supply the stuff segments.
    """

    labels: str
    images: str
    record_type: type[AdeInstanceRecord] | type[CityscapesRecord]
    stuff: LabelMapLayout | None = None

    def find_records(self, locator: SplitLocator) -> list[DatasetRecord]:
        """List a split's records.

        Args:
            locator: The split to read.

        Returns:
            One record per instance PNG; empty if the files do not have this layout.
        """
        pairs = list(locator.find_pairs(self.labels, self.images))
        if not self.stuff:
            return [self.record_type(*pair) for pair in pairs]
        build_semantic_record = self.stuff.build_record_factory(locator)
        return [
            AdeInstanceRecord(image_path, label_path, build_semantic_record(image_path))
            for image_path, label_path in pairs
        ]


@dataclass(frozen=True)
class CocoJsonLayout:
    """A benchmark in COCO panoptic or instance format.

    Attributes:
        labels: Path template of the JSON file.
        images: Path template of the image directory.
        panoptic_directory: Path template of the PNG directory, if it is not named after the JSON.
        semantic: Separate ground truth for mIoU.
        get_image_name: Maps a PNG's name to its image, if the JSON's image names are wrong.
    """

    labels: str
    images: str
    panoptic_directory: str | None = None
    semantic: LabelMapLayout | None = None
    get_image_name: Callable[[str], str] | None = None

    def find_records(self, locator: SplitLocator) -> list[DatasetRecord]:
        """List a split's records.

        Args:
            locator: The split to read.

        Returns:
            One record per image; empty if the JSON file does not exist.

        Raises:
            InputError: If the file is invalid or has the wrong number of categories.
        """
        json_path = locator.resolve_path(self.labels)
        if not json_path.exists():
            return []
        image_directory = locator.resolve_path(self.images)
        label_directory = (
            locator.resolve_path(self.panoptic_directory) if self.panoptic_directory else None
        )
        dataset = read_coco(json_path, image_directory, label_directory)
        expected_count = len(load_label_table(locator.vocabulary))
        if len(dataset.vocabulary) != expected_count:
            raise InputError(
                f"{json_path} has {len(dataset.vocabulary)} categories, but {locator.vocabulary} "
                f"has {expected_count}. To use other data, set the paths under DATASETS.OWN."
            )
        records = list(dataset.records)
        for i, record in enumerate(records):
            if self.get_image_name and isinstance(record, PanopticRecord):
                image_name = self.get_image_name(record.label_path.name)
                records[i] = replace(record, image_path=image_directory / image_name)
            if self.semantic:
                build_semantic_record = self.semantic.build_record_factory(locator)
                records[i] = PanopticSemanticRecord(
                    record, build_semantic_record(record.image_path)
                )
        return records


DatasetLayout = LabelMapLayout | InstanceMapLayout | CocoJsonLayout
