"""The page's project-level routes: the image list, classes, threshold and exports."""

import secrets
from pathlib import Path
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Body

from eovsam.server.annotation.class_list import (
    ProjectClasses,
    convert_to_project_classes,
    merge_classes,
    remove_class,
    replace_examples,
)
from eovsam.server.annotation.exporter import ExportFormat, ProjectExporter, ProjectExportJob
from eovsam.server.annotation.image_repository import ImageRepository, encode_image_key
from eovsam.server.annotation.relinking import relink_moved_images
from eovsam.server.annotation.schemas import (
    ClassName,
    ExampleReference,
    FrozenModel,
    ProjectClass,
    Score,
)
from eovsam.server.annotation.suggestions import ObjectSuggester
from eovsam.server.image_sources import replace_surrogates
from eovsam.structures.class_names import build_name_key
from eovsam.structures.vocabulary import list_builtin_vocabularies, to_vocabulary


class ImageChangeLog:
    """An append-only log of uploaded and edited images, for incremental polling.

    Attributes:
        id: Random, and renewed when images have moved. With another id, a client lists all.
        relative_paths: One entry per change. A client's cursor is an index into this list.
    """

    def __init__(self) -> None:
        self.id = secrets.token_hex(8)
        self.relative_paths: list[Path] = []


class AddClassesRequest(FrozenModel):
    """A request to add classes.

    Attributes:
        text: Comma-separated class names, or the name of a built-in vocabulary.
        is_single_name: Whether `text` is one class name, which may contain commas.
    """

    text: str
    is_single_name: bool = False


class ExampleUpdateRequest(FrozenModel):
    """A request to add or remove a few-shot example.

    Attributes:
        name: The class name. It is added to the class list if necessary.
        example: The stored object.
        is_example: True to add the example, False to remove it.
    """

    name: ClassName
    example: ExampleReference
    is_example: bool


class ExportRequest(FrozenModel):
    """A request to start an export.

    Attributes:
        format: The dataset format.
        scope: Whether to export one image, the checked images, or all images.
        image_key: The image, if `scope` is "image".
        threshold: Minimum score of the suggestions that are added to unchecked images.
    """

    format: ExportFormat
    scope: Literal["image", "checked", "all"]
    image_key: str = ""
    threshold: Score


def build_project_router(
    repository: ImageRepository,
    suggester: ObjectSuggester,
    exporter: ProjectExporter,
    change_log: ImageChangeLog,
) -> APIRouter:
    """Build the routes that read and modify project-level state.

    Args:
        repository: The project's images.
        suggester: Provides the model and the store.
        exporter: Runs the export jobs.
        change_log: The images that have changed since the server started.

    Returns:
        The router.
    """
    router, store, executor = APIRouter(), suggester.store, suggester.executor

    def list_images() -> list[Path]:
        relative_paths = repository.list_images()
        if relink_moved_images(store, repository.directory, relative_paths):
            change_log.id = secrets.token_hex(8)
        return relative_paths

    @router.get("/project")
    def get_project(log_id: str = "", cursor: int = 0) -> dict[str, Any]:
        """List all images or, given a previous `log_id` and `cursor`, only the changed ones."""
        next_cursor = len(change_log.relative_paths)
        if log_id == change_log.id:
            relative_paths = change_log.relative_paths[cursor:next_cursor]
        else:
            relative_paths = list_images()
        settings = store.load_settings()
        examples = suggester.resolve_examples(settings.classes)
        return {
            "id": store.project_id,
            "log_id": change_log.id,
            "cursor": next_cursor,
            "directory_name": replace_surrogates(repository.directory.name),
            "classes": examples.usable_classes,
            "warnings": examples.warnings,
            "threshold": settings.threshold,
            "default_threshold": executor.segmenter.predictor.default_threshold,
            "is_interactive": executor.is_interactive,
            "images": [
                {
                    "key": encode_image_key(path),
                    "name": replace_surrogates(path.as_posix()),
                    "status": store.read_status(path),
                }
                for path in dict.fromkeys(relative_paths)
            ],
        }

    @router.post("/classes")
    def add_classes(request: AddClassesRequest) -> list[str]:
        """Add classes, and return their names as the class list spells them."""
        text = request.text.strip()
        # With a trailing comma, text such as `notes.txt` is never taken for a file's path.
        class_text = text if text.lower() in list_builtin_vocabularies() else f"{text},"
        vocabulary = to_vocabulary([text] if request.is_single_name else class_text)
        new_classes = convert_to_project_classes(vocabulary)
        store.update_classes(lambda classes: merge_classes(classes, new_classes))
        new_keys = {build_name_key(entry.name) for entry in new_classes}
        return [
            entry.name
            for entry in store.load_settings().classes
            if build_name_key(entry.name) in new_keys
        ]

    @router.put("/classes")
    def restore_class(entry: ProjectClass, index: int) -> None:
        """Undo a deletion by inserting the class at its previous index."""

        def insert_class(classes: ProjectClasses) -> ProjectClasses:
            *others, last = merge_classes(classes, [entry])
            is_new = len(others) == len(classes)
            return (*others[:index], last, *others[index:]) if is_new else (*others, last)

        store.update_classes(insert_class)

    @router.delete("/classes")
    def delete_class(name: str) -> None:
        store.update_classes(
            lambda classes: remove_class(suggester.resolve_examples(classes).classes, name)
        )

    @router.post("/examples")
    def update_example(request: ExampleUpdateRequest) -> None:
        def apply_request(classes: ProjectClasses) -> ProjectClasses:
            name = request.name
            classes = merge_classes(classes, [ProjectClass(name=name, synonyms=(name,))])
            resolved = suggester.resolve_examples(classes)
            entry = next(
                entry
                for entry in resolved.usable_classes
                if build_name_key(entry.name) == build_name_key(name)
            )
            others = [item for item in entry.examples if item != request.example]
            examples = [*others, request.example] if request.is_example else others
            return replace_examples(resolved.classes, entry.name, examples)

        store.update_classes(apply_request)

    @router.put("/threshold")
    def set_threshold(threshold: Annotated[Score, Body(embed=True)]) -> None:
        store.set_threshold(threshold)

    @router.post("/exports")
    def start_export(request: ExportRequest) -> ProjectExportJob:
        if request.scope == "image":
            paths = [repository.resolve_key(request.image_key).relative_path]
        else:
            paths = list_images()
            # The export reports each annotated image that is missing.
            paths += [path for path in store.read_fingerprints() if repository.is_missing(path)]
        if request.scope == "checked":
            paths = [path for path in paths if store.read_status(path) == "checked"]
        return exporter.start_job(request.format, paths, request.threshold)

    @router.get("/exports/{job_id}")
    def get_export(job_id: str) -> ProjectExportJob:
        return exporter.get_job(job_id)

    @router.delete("/exports/{job_id}")
    def cancel_export(job_id: str) -> None:
        if (job := exporter.get_job(job_id)).state == "running":
            job.state = "cancelled"

    return router
