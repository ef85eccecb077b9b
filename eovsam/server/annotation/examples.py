"""Resolving few-shot examples. An example teaches the class that its object currently has."""

from pathlib import Path
from typing import NamedTuple

from eovsam.errors import EovsamError
from eovsam.server.annotation.class_list import ProjectClasses
from eovsam.server.annotation.fingerprints import has_image_changed
from eovsam.server.annotation.image_repository import decode_image_key
from eovsam.server.annotation.schemas import ExampleReference, RleMask
from eovsam.server.annotation.store import AnnotationStore
from eovsam.server.image_sources import ImageFileVersion, replace_surrogates, resolve_image_file
from eovsam.server.model_executor import ModelExecutor
from eovsam.structures.class_names import build_name_key

type ResolvedExample = tuple[ImageFileVersion, RleMask]


class ProjectExamples(NamedTuple):
    """The current state of a project's examples.

    Attributes:
        classes: The class list, with each example under its object's current class. Unusable
            examples stay where they were, so that they return when their object or image does.
        usable: The image and mask of each example that the model can learn from.
        warnings: A message for each example whose image is missing, unreadable or changed.
    """

    classes: ProjectClasses
    usable: dict[ExampleReference, ResolvedExample]
    warnings: list[str]

    @property
    def usable_classes(self) -> ProjectClasses:
        """The class list, with only the usable examples."""
        return tuple(
            entry.model_copy(
                update={"examples": tuple(item for item in entry.examples if item in self.usable)}
            )
            for entry in self.classes
        )


def resolve_examples(
    classes: ProjectClasses, store: AnnotationStore, directory: Path, executor: ModelExecutor
) -> ProjectExamples:
    """Look up the current class, image and mask of every example.

    Args:
        classes: The stored class list.
        store: Provides the examples' objects.
        directory: The resolved image directory.
        executor: Decodes an image whose file has changed.

    Returns:
        The examples.
    """
    grouped: dict[str, dict[ExampleReference, None]] = {
        build_name_key(entry.name): {} for entry in classes
    }
    usable: dict[ExampleReference, ResolvedExample] = {}
    warnings = []

    def resolve_example(example: ExampleReference) -> str | None:
        """Record the example if it is usable, and return the key of its class."""
        relative_path = decode_image_key(example.photo)
        annotations = store.load_annotations(relative_path)
        item = next((item for item in annotations.active_objects if item.id == example.id), None)
        if not item or build_name_key(item.name) not in grouped:
            return None
        image_file = resolve_image_file(directory, relative_path)
        if has_image_changed(annotations, image_file, executor):
            raise EovsamError(f"{relative_path} has changed. Open it to keep or remove its masks.")
        usable[example] = image_file, item.mask
        return build_name_key(item.name)

    for entry in classes:
        for example in entry.examples:
            try:
                class_key = resolve_example(example)
            except EovsamError as error:
                class_key = None
                warnings.append(
                    replace_surrogates(f"An example of “{entry.name}” is unused: {error}")
                )
            grouped[class_key or build_name_key(entry.name)][example] = None
    regrouped_classes = tuple(
        entry.model_copy(update={"examples": tuple(grouped[build_name_key(entry.name)])})
        for entry in classes
    )
    return ProjectExamples(regrouped_classes, usable, warnings)
