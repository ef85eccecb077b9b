"""Exporting an annotation project as a zipped dataset, on a background thread."""

import json
import logging
import secrets
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from eovsam.errors import EovsamError, InputError
from eovsam.export.datasets import save_dataset
from eovsam.export.file_names import StemAllocator
from eovsam.export.label_images import encode_png
from eovsam.export.labeled_images import IMAGE_DIRECTORY_NAME, LabeledImage, write_items
from eovsam.server.annotation.archives import (
    ExportArchive,
    create_staging_directory,
    remove_stale_staging_directory,
)
from eovsam.server.annotation.class_list import (
    ProjectClasses,
    assign_category_ids,
    convert_to_vocabulary,
    merge_classes,
)
from eovsam.server.annotation.fingerprints import has_image_changed
from eovsam.server.annotation.schemas import ImageAnnotations, NamedMask, ProjectClass
from eovsam.server.annotation.suggestions import ObjectSuggester
from eovsam.server.image_sources import (
    ImageFileVersion,
    NotFoundError,
    replace_surrogates,
    resolve_image_file,
)
from eovsam.server.memory import is_out_of_memory
from eovsam.structures.class_names import build_name_key
from eovsam.structures.regions import Region
from eovsam.structures.result import Result
from eovsam.structures.segments import Segment

logger = logging.getLogger(__name__)
MAX_RUNNING_JOBS = 8
MAX_FINISHED_JOBS = 8  # older ones are deleted, with their archives, when a job starts
FLAT_FORMATS = ("coco_panoptic", "masks")  # one object per pixel
ExportFormat = Literal["coco_instances", "coco_panoptic", "yolo", "labelme", "masks", "cutouts"]


class ProjectExportJob(BaseModel):
    """The progress of one export, which the page polls.

    Attributes:
        id: An unguessable id. It authorizes the download, which a browser sends without the token.
        format: The dataset format.
        total_image_count: Number of images requested.
        processed_image_count: Number of images exported or skipped so far.
        exported_image_count: Number of images exported so far.
        exported_object_count: Number of objects exported so far.
        warnings: Messages for the user about skipped or changed images, and omitted objects.
        state: "running" includes waiting for earlier jobs.
        error: The error message, if `state` is "failed".
    """

    id: str
    format: ExportFormat
    total_image_count: int
    processed_image_count: int = 0
    exported_image_count: int = 0
    exported_object_count: int = 0
    warnings: list[str] = []
    state: Literal["running", "ready", "failed", "cancelled"] = "running"
    error: str = ""


def _save_label_maps(
    results: Iterable[tuple[Path, Result]], output_directory: Path, image_directory: Path
) -> None:
    """Write the images, PNGs of class indices and `classes.json`, as `eovsam train` reads them."""

    def iterate_labeled_images() -> Iterator[LabeledImage]:
        stem_allocator = StemAllocator()
        for path, result in results:
            relative_path = path.relative_to(image_directory)
            stem = stem_allocator.allocate_stem(relative_path.with_suffix(""), relative_path)
            yield LabeledImage(path, relative_path, stem, result)

    def write_files(item: LabeledImage) -> None:
        assert item.result.labels is not None
        png_bytes = encode_png(item.result.labels, len(item.result.class_names))
        item.create_output_path(output_directory / "labels", ".png").write_bytes(png_bytes)
        item.copy_image(output_directory)

    for item, _ in write_items(
        write_files, iterate_labeled_images(), reserved_name=IMAGE_DIRECTORY_NAME
    ):
        class_names = item.result.class_names
    (output_directory / "classes.json").write_text(json.dumps(class_names), encoding="ascii")


class ProjectExporter:
    """Run export jobs one at a time, and keep their archives in temporary files.

    Args:
        suggester: Provides the stored annotations, and suggestions for unchecked images.
    """

    def __init__(self, suggester: ObjectSuggester) -> None:
        self.suggester = suggester
        self._jobs: dict[str, ProjectExportJob] = {}
        self._thread_pool = ThreadPoolExecutor(1, "export")
        self._archives: dict[str, ExportArchive] = {}
        remove_stale_staging_directory(suggester.store.directory)

    def close(self) -> None:
        """Cancel all jobs, wait for the running one to stop, and delete the archives."""
        for job in self._jobs.values():
            job.state = "cancelled"
        self._thread_pool.shutdown(cancel_futures=True)
        for archive in self._archives.values():
            archive.close()

    def start_job(
        self, export_format: ExportFormat, relative_paths: list[Path], threshold: float
    ) -> ProjectExportJob:
        """Queue an export.

        Args:
            export_format: The dataset format.
            relative_paths: The images, relative to the image directory.
            threshold: Minimum score of the suggestions that are added to unchecked images.

        Returns:
            The job, which the background thread updates in place.

        Raises:
            InputError: If `relative_paths` is empty, or `MAX_RUNNING_JOBS` jobs are running.
        """
        if not relative_paths:
            raise InputError("There is no photo to export.")
        if sum(job.state == "running" for job in self._jobs.values()) >= MAX_RUNNING_JOBS:
            raise InputError("Several exports are waiting already. Try again when they are done.")
        finished_jobs = [job for job in self._jobs.values() if job.state != "running"]
        for expired_job in finished_jobs[:-MAX_FINISHED_JOBS]:
            self._jobs.pop(expired_job.id, None)
            if archive := self._archives.pop(expired_job.id, None):
                archive.close()
        job = ProjectExportJob(
            id=secrets.token_urlsafe(24),
            format=export_format,
            total_image_count=len(relative_paths),
        )
        self._jobs[job.id] = job
        self._thread_pool.submit(self._run_job, job, relative_paths, threshold)
        return job

    def get_job(self, job_id: str) -> ProjectExportJob:
        """Look up a job.

        Args:
            job_id: The job's `id`.

        Returns:
            The job.

        Raises:
            NotFoundError: If the id is unknown or has expired.
        """
        if job_id not in self._jobs:
            raise NotFoundError("That export is no longer available. Start it again.")
        return self._jobs[job_id]

    def get_archive(self, job: ProjectExportJob) -> ExportArchive:
        """Get a job's zip file.

        Args:
            job: The job.

        Returns:
            The archive.

        Raises:
            NotFoundError: If the job's state is not "ready".
        """
        if job.state != "ready":
            raise NotFoundError("That export is not ready.")
        return self._archives[job.id]

    def _run_job(self, job: ProjectExportJob, relative_paths: list[Path], threshold: float) -> None:
        try:
            self._write_archive(job, relative_paths, threshold)
            job.state = "ready"
        except Exception as error:
            if not isinstance(error, EovsamError | OSError):
                logger.exception("The export failed.")
            message = "The server ran out of memory." if is_out_of_memory(error) else error
            job.state, job.error = "failed", replace_surrogates(message)

    def _write_archive(
        self, job: ProjectExportJob, relative_paths: list[Path], threshold: float
    ) -> None:
        store, image_directory = self.suggester.store, self.suggester.image_directory
        # Take a snapshot first, so that edits during the export do not affect it.
        project_classes, annotations_by_path = store.load_settings().classes, {}
        for path in relative_paths:
            try:
                annotations_by_path[path] = store.load_annotations(path)
            except EovsamError as error:
                job.warnings.append(replace_surrogates(f"{path} is left out: {error}"))
        object_names = {
            item.name
            for annotations in annotations_by_path.values()
            for item in annotations.active_objects
        }
        export_classes = merge_classes(
            project_classes,
            (ProjectClass(name=name, synonyms=(name,)) for name in sorted(object_names)),
        )
        if not export_classes:
            raise InputError("There is nothing to export yet. Name a class, or add an object.")

        def iterate_results() -> Iterator[tuple[Path, Result]]:
            for path, annotations in annotations_by_path.items():
                if job.state == "cancelled":
                    raise InputError("The export was cancelled.")
                try:
                    image_file = resolve_image_file(image_directory, path)
                    with self.suggester.executor.reserve_memory(image_file):
                        result = self._build_result(
                            job, image_file, annotations, project_classes, export_classes, threshold
                        )
                except InputError as error:
                    job.warnings.append(replace_surrogates(f"{path} is left out: {error}"))
                else:
                    job.exported_image_count += 1
                    job.exported_object_count += len(result.segments or ())
                    yield image_directory / path, result
                job.processed_image_count += 1

        with create_staging_directory(store.directory) as staging_directory:
            output_directory = staging_directory / "dataset"
            if job.format == "masks":
                _save_label_maps(iterate_results(), output_directory, image_directory)
            else:
                save_dataset(
                    iterate_results(),
                    job.format,
                    output_directory,
                    images=image_directory,
                    ids=assign_category_ids(export_classes),
                )
            self._archives[job.id] = ExportArchive(output_directory)

    def _build_result(
        self,
        job: ProjectExportJob,
        image_file: ImageFileVersion,
        annotations: ImageAnnotations,
        project_classes: ProjectClasses,
        export_classes: ProjectClasses,
        threshold: float,
    ) -> Result:
        """Combine an image's stored objects and suggestions, as the page displays them.

        Suggestions come from `project_classes`. Class indices refer to `export_classes`, which
        also has the names that occur only on stored objects.
        """
        executor = self.suggester.executor
        if has_image_changed(annotations, image_file, executor):
            raise InputError(
                "It has changed since it was labelled. Open it to keep or remove its masks."
            )
        suggestions = self.suggester.suggest_objects(
            image_file, annotations, project_classes, threshold
        )
        image = executor.read_image(image_file)
        scored_objects: list[tuple[NamedMask, float | None]] = [
            (item, item.score if item.is_unmodified_suggestion else None)
            for item in annotations.active_objects
        ]
        scored_objects += [(item, item.score) for item in suggestions]

        vocabulary = convert_to_vocabulary(export_classes)
        is_thing = executor.prepare_classes(vocabulary).categories.class_is_thing
        index_by_key = {
            build_name_key(entry.name): index for index, entry in enumerate(export_classes)
        }
        segment_regions = []
        for segment_id, (item, model_score) in enumerate(scored_objects, 1):
            class_index, region = (
                index_by_key[build_name_key(item.name)],
                Region.from_rle(item.mask.rle),
            )
            score = 1.0 if model_score is None else model_score
            name = export_classes[class_index].name
            segment = Segment(
                segment_id, class_index, name, score, region.box, region.area, is_thing[class_index]
            )
            segment_regions.append((segment, region))
        result = Result.from_regions(
            vocabulary.labels,
            segment_regions,
            image.height,
            image.width,
            keep_occluded=job.format not in FLAT_FORMATS,
        )
        if occluded_count := len(segment_regions) - len(result.segments or ()):
            warning = (
                f"{image_file.relative_path}: left out {occluded_count} that other objects cover "
                "fully. COCO instances keeps them."
            )
            job.warnings.append(replace_surrogates(warning))
        return replace(result, class_is_thing=is_thing, image=image)
