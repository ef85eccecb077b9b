"""`ConceptBank` and its file format.

A bank is a safetensors file whose metadata key `eovsam_bank` holds the JSON of `BankHeader`. The
tensors are `<class index>.<concept key>`, `visual` if the bank has a linear probe and, since format
2, a checksum.
"""

import hashlib
import json
import os
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from eovsam.checkpoint.concept_bank.header import (
    BANK_FORMAT_VERSION,
    PROTOTYPES_KEY,
    SAM3_FINGERPRINT_PREFIX,
    BankHeader,
    Concept,
)
from eovsam.checkpoint.concept_bank.importer import import_bank
from eovsam.checkpoint.stored_model import find_bundled_model
from eovsam.checkpoint.tensor_files import read_safetensors, write_safetensors
from eovsam.errors import InputError, WeightsError
from eovsam.structures.vocabulary import Vocabulary
from eovsam.utils.state_dict import compute_fingerprint

MIN_PHRASE_WEIGHT = 0.05  # a phrase with a lower fusion weight is treated as unused


@dataclass(frozen=True, eq=False)
class ConceptBank:
    """Calibrated class embeddings, usable in place of class names with the model that built them.

    `Segmenter.calibrate` and `Segmenter.learn` build one.

    Attributes:
        header: The classes, their calibration records, and the model's fingerprint.
        concepts: Each class's prompt embeddings and, if it was learned from examples, prototypes.
        visual: [classes, channels + 1] weights of a linear probe on dense features, with the bias
            last; None if the bank has no probe.
    """

    header: BankHeader
    concepts: list[Concept]
    visual: Tensor | None = None

    @property
    def vocabulary(self) -> Vocabulary:
        """The bank's classes, each with its label as its only name."""
        classes = self.header.classes
        return Vocabulary(
            synonyms=tuple((entry.name,) for entry in classes),
            is_thing=tuple(entry.is_thing for entry in classes),
            labels=tuple(entry.name for entry in classes),
            ids=tuple(entry.id for entry in classes if entry.id is not None) or None,
        )

    @property
    def needs_names(self) -> bool:
        """Whether an open-set bank has a class without prototypes, which only its name can find."""
        return not self.header.covers_image and not all(
            PROTOTYPES_KEY in concept for concept in self.concepts
        )

    @property
    def phrase_vocabulary(self) -> Vocabulary:
        """`vocabulary`, with the phrases of weight `MIN_PHRASE_WEIGHT` or more as synonyms."""
        synonyms = []
        for entry in self.header.classes:
            texts = [phrase.text for phrase in entry.phrases if phrase.weight >= MIN_PHRASE_WEIGHT]
            synonyms.append(tuple(dict.fromkeys([entry.name, *texts])))
        return replace(self.vocabulary, synonyms=tuple(synonyms))

    def check_model(self, model_fingerprint: str) -> None:
        """Check that the bank can run with a model.

        Args:
            model_fingerprint: The model's fingerprint.

        Raises:
            WeightsError: If the bank was built with another model.
        """
        expected = self.header.model
        accepts_any_sam3 = expected == SAM3_FINGERPRINT_PREFIX
        is_sam3 = model_fingerprint.startswith(SAM3_FINGERPRINT_PREFIX)
        if model_fingerprint != expected and not (accepts_any_sam3 and is_sam3):
            raise WeightsError(
                f"The bank was built for another model, {find_bundled_model(expected) or expected}"
                f", not {model_fingerprint}. Load that model, or calibrate this one."
            )

    def check_classes(self, vocabulary: Vocabulary, dataset_name: str) -> None:
        """Check that the bank has a dataset's classes in the same order, ignoring case.

        The ConceptBank authors' banks spell some names differently, so only their class count is
        checked.

        Args:
            vocabulary: The dataset's classes.
            dataset_name: The dataset's name, for the error message.

        Raises:
            InputError: If the classes differ.
        """
        bank_labels = [label.lower() for label in self.vocabulary.labels]
        dataset_labels = [label.lower() for label in vocabulary.labels]
        is_imported = self.header.model == SAM3_FINGERPRINT_PREFIX
        if len(bank_labels) != len(dataset_labels) or (
            bank_labels != dataset_labels and not is_imported
        ):
            raise InputError(
                f"The bank's {len(bank_labels)} classes must match the {len(dataset_labels)} "
                f"classes of {dataset_name}, in the same order."
            )

    def compute_fingerprint(self) -> str:
        """Compute a digest of the bank's tensors and header.

        Returns:
            A hexadecimal digest, which saving and loading preserve.
        """
        header_digest = hashlib.sha256(self.header.model_dump_json().encode()).hexdigest()[:16]
        return compute_fingerprint(self._collect_tensors()) + header_digest

    def _collect_tensors(self) -> dict[str, Tensor]:
        tensors = {
            f"{class_index}.{key}": tensor
            for class_index, concept in enumerate(self.concepts)
            for key, tensor in concept.items()
        }
        if self.visual is not None:
            tensors["visual"] = self.visual
        return {key: tensor.cpu().contiguous().clone() for key, tensor in tensors.items()}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the bank atomically as a safetensors file.

        Args:
            path: The output file.

        Raises:
            OSError: If the file cannot be written.
        """
        metadata = {"eovsam_bank": self.header.model_dump_json()}
        write_safetensors(Path(path), self._collect_tensors(), metadata)

    @staticmethod
    def load(path: str | os.PathLike[str]) -> ConceptBank:
        """Read a bank.

        Args:
            path: A file from `save`, or a file of the ConceptBank authors as `file.pt` or
                `file.pt:key`.

        Returns:
            The bank, on the CPU.

        Raises:
            WeightsError: If the file is missing, corrupted or not a bank, or has a newer format.
        """
        file_name, _, bank_key = os.fspath(path).partition(".pt:")
        if bank_key or file_name.endswith(".pt"):
            torch_path = Path(f"{file_name}.pt" if bank_key else file_name)
            return ConceptBank(*import_bank(torch_path, bank_key))
        if not Path(path).is_file():
            raise WeightsError(f"{path} does not exist.")
        tensors, metadata = read_safetensors(Path(path))
        try:
            header_fields = json.loads(metadata["eovsam_bank"])
            if header_fields["format"] > BANK_FORMAT_VERSION:
                raise WeightsError(
                    f"{path} has format {header_fields['format']}, but the newest supported format "
                    f"is {BANK_FORMAT_VERSION}. Upgrade eovsam to read it."
                )
            header = BankHeader.model_validate(header_fields | {"format": BANK_FORMAT_VERSION})
            visual = tensors.pop("visual").clone() if "visual" in tensors else None
            concepts: list[Concept] = [{} for _ in header.classes]
            for name, tensor in tensors.items():
                class_index, key = name.split(".")
                concepts[int(class_index)][key] = tensor.to(torch.float32, copy=True)
            if not all(concepts):
                raise KeyError(f"class {concepts.index({})}")
        except (LookupError, ValueError) as error:
            raise WeightsError(f"{path} is not a complete concept bank: {error!r}") from error
        return ConceptBank(header, concepts, visual)
