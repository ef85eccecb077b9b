"""Datasets built from stored results for `--format`. An edited dataset is never overwritten."""

import hashlib
import os
from collections.abc import Collection, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

from eovsam.batch.dataset_manifest import DatasetManifest, carry_over_user_files, record_files
from eovsam.batch.failures import FileFailure
from eovsam.batch.inputs import InputFile, find_common_directory
from eovsam.data.io.images import read_image
from eovsam.errors import InputError, require
from eovsam.export.corrected_results import read_result
from eovsam.export.datasets import DATASET_WRITERS
from eovsam.export.geotiff import may_be_georeferenced
from eovsam.export.labeled_images import LabeledImage
from eovsam.export.result_files import ResultFiles
from eovsam.utils.atomic_files import write_directory_atomically
from eovsam.utils.concurrency import map_with_prefetch
from eovsam.utils.progress import console, track_progress

FORMATS_WITHOUT_IMAGES = ("csv", "geojson")
READER_THREAD_COUNT = 2


def check_formats(formats: Collection[str], files: Sequence[InputFile]) -> None:
    """Check, before any inference, that the inputs can be exported in the requested formats.

    Args:
        formats: The `--format` names.
        files: The job's inputs.

    Raises:
        InputError: A video is exported as anything but csv, or geojson has no georeferenced input.
        EovsamError: geojson is requested and rasterio is not installed.
    """
    image_formats = sorted(set(formats) - {"csv"})
    if image_formats and any(file.is_video for file in files):
        raise InputError(
            f"--format must be csv for videos, because their frames have no image files; got "
            f"{', '.join(image_formats)}."
        )
    if "geojson" in formats:
        require("rasterio")
        for file in files:
            with suppress(Exception):  # a corrupt file is reported when it is segmented
                if may_be_georeferenced(file.path):
                    return
        raise InputError("--format geojson requires georeferenced images, but no input is one.")


@dataclass(frozen=True)
class DatasetExport:
    """One exported dataset, with a manifest that records its sources and contents.

    Attributes:
        directory: The dataset directory. Its name is the format's name.
        settings_digest: The `ModelSetup.settings_digest` of the exported results.
        blur: The `--blur` flag.
    """

    directory: Path
    settings_digest: str
    blur: bool = False

    @property
    def is_blurred(self) -> bool:
        """Whether the dataset has images, and they are blurred."""
        return self.blur and self.directory.name not in FORMATS_WITHOUT_IMAGES

    def _compute_sources_digest(self, files: Sequence[InputFile], input_root: Path) -> str:
        """Hash everything the dataset is built from. Each result JSON has its image's SHA-256."""
        digest = hashlib.sha256(b"blurred" if self.is_blurred else b"")
        for file in files:
            digest.update(os.fsencode(file.path.relative_to(input_root).as_posix()))
            for result_files in file.list_result_files():
                for path in filter(
                    Path.exists, (result_files.metadata_path, *result_files.map_paths)
                ):
                    digest.update(path.read_bytes())
        return digest.hexdigest()

    def is_stale(self, files: Sequence[InputFile], input_paths: Sequence[Path]) -> bool:
        """Check whether `directory` has a dataset that `write_dataset` would update.

        Args:
            files: Inputs that have complete results.
            input_paths: The paths given to `plan_inputs`.

        Returns:
            Whether eovsam wrote a dataset there, from other results or with another `blur`.
        """
        with suppress(InputError):  # the directory is the user's
            if manifest := DatasetManifest.from_directory(self.directory):
                input_root = find_common_directory(input_paths)
                return manifest.sources != self._compute_sources_digest(files, input_root)
        return False

    def _read_verified_manifest(self) -> DatasetManifest | None:
        manifest = DatasetManifest.from_directory(self.directory)
        if manifest:
            manifest.check_unmodified(self.directory)
        return manifest

    def check_replaceable(self, files: Sequence[InputFile], overwrite: bool) -> bool:
        """Check that an existing dataset in `directory` may be replaced.

        Args:
            files: The inputs of the new dataset.
            overwrite: The `--overwrite` flag.

        Returns:
            Whether the existing dataset is outdated: it has other settings, or images that are
            not in `files`.

        Raises:
            InputError: It is outdated and `overwrite` is false, or it was edited, or eovsam did
                not write it.
        """
        manifest = self._read_verified_manifest()
        stems = {file.stem.as_posix() for file in files}
        is_outdated = manifest is not None and (
            manifest.settings != self.settings_digest or not stems.issuperset(manifest.images)
        )
        if is_outdated and not overwrite:
            raise InputError(
                f"{self.directory} already exists, from other images or settings. "
                "Choose another --output, or add --overwrite."
            )
        return is_outdated

    def write_dataset(
        self,
        files: Sequence[InputFile],
        empty_inputs: Collection[Path],
        input_root: Path,
        class_is_thing: tuple[bool, ...],
        category_ids: Sequence[int] | None,
    ) -> set[Path]:
        """Write the dataset atomically, unless it is up to date. Files that the user added stay.

        Args:
            files: Inputs that have complete results.
            empty_inputs: Those in which nothing was found. A blurred dataset omits them.
            input_root: The directory that the dataset's image file names are relative to.
            class_is_thing: Whether each class is a thing.
            category_ids: The user's id for each class, if any.

        Returns:
            The input paths that failed to export. They are reported and omitted.

        Raises:
            InputError: The existing dataset was edited, or eovsam did not write it.
            EovsamError: The disk is full.
        """
        failed_paths = set()

        def record_failure(path: Path, error: Exception) -> None:
            FileFailure.from_exception(path, error).report_or_raise()
            failed_paths.add(path)

        def load_result(item: tuple[InputFile, ResultFiles]) -> LabeledImage | None:
            file, result_files = item
            try:
                image = read_image(file.path) if self.is_blurred else None
                result = read_result(result_files, class_is_thing, image)
            except Exception as error:
                record_failure(file.path, error)
                return None
            name = file.path.relative_to(input_root)
            if file.is_video:
                name /= result_files.metadata_path.stem  # the frame index
            stem = name if file.is_video else file.stem
            return LabeledImage(file.path, name, stem, result, record_failure, self.is_blurred)

        manifest = self._read_verified_manifest()  # again, because inference can take hours
        sources_digest = self._compute_sources_digest(files, input_root)
        if manifest and manifest.sources == sources_digest:
            console.print(f"{self.directory} is up to date.")
            return failed_paths
        if self.is_blurred:
            files = [file for file in files if file.path not in empty_inputs]
        items = [(file, paths) for file in files for paths in file.list_result_files()]
        with (
            closing(track_progress(items, self.directory.name, transient=True)) as tracked_items,
            write_directory_atomically(self.directory, replace=True) as staging_directory,
        ):
            if items:
                images = map_with_prefetch(load_result, tracked_items, READER_THREAD_COUNT)
                DATASET_WRITERS[self.directory.name](
                    filter(None, images), staging_directory, category_ids
                )
            DatasetManifest(
                settings=self.settings_digest,
                sources=None if failed_paths else sources_digest,
                images=[file.stem.as_posix() for file in files if file.path not in failed_paths],
                files=record_files(staging_directory),
            ).write_manifest(staging_directory)
            if manifest:
                carry_over_user_files(manifest, self.directory, staging_directory)
        console.print(f"Wrote {self.directory}, for the images in {input_root}")
        return failed_paths
