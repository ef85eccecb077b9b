"""A one-pass model's prediction for one image, and its decoding."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

from numpy.typing import NDArray
from torch import Tensor

from eovsam.inference.heads.query import QueryHead
from eovsam.inference.postprocessing.instance import decode_instances
from eovsam.inference.postprocessing.semantic import (
    ClassMaps,
    PendingMaps,
    compute_class_maps,
    compute_class_scores,
    compute_map_tensors,
    decode_maps,
)
from eovsam.inference.prediction import EnsembleWeightPair, ImagePrediction
from eovsam.modeling.spec import Protocol
from eovsam.runtime.host_transfer import AsyncHostTransfer
from eovsam.structures.candidates import Candidates
from eovsam.structures.predictions import Prediction, Queries
from eovsam.structures.result import Result


@dataclass(frozen=True)
class OnePassPrediction(ImagePrediction):
    """The output of one forward pass, with the head that scores it.

    Attributes:
        output: The network's output, as a batch of one.
        head: The classes that the network ran with.
        protocol: "release" decodes instances as the authors' code does.
    """

    output: Prediction
    head: QueryHead
    protocol: Protocol

    def compute_queries(self) -> Queries:
        """Return the classified queries; see `QueryHead.compute_queries`."""
        return self.head.compute_queries(self.output)

    def _compute_map_queries(self) -> Queries:
        queries = self.head.compute_exhaustive_queries(self.output)
        return self.head.extend_map_queries(queries, self.output)

    def generate_candidates(self, threshold: float) -> Candidates:
        return self.head.generate_candidates(self.output, threshold)

    def select_objects(self, threshold: float) -> Candidates:
        return self.head.select_objects(self.output, threshold)

    def start_decoding(
        self, tasks: Collection[str], ensemble_weights: EnsembleWeightPair | None = None
    ) -> Callable[[], Result]:
        runner = self.head.runner
        queries = self.head.compute_exhaustive_queries(self.output, ensemble_weights)
        map_queries = self.head.extend_map_queries(queries, self.output)
        class_indices, is_thing = self.categories.get_tensors(runner.device)
        semantic, panoptic = "semantic" in tasks, "panoptic" in tasks
        with runner.use_precision(mixed=False):
            tensors = compute_map_tensors(
                map_queries, class_indices, is_thing, self.geometry, semantic, panoptic
            )
        pending_maps = PendingMaps(self.categories.names, AsyncHostTransfer(tensors))
        if "instance" not in tasks:
            return pending_maps.wait_for_result
        release = self.protocol == "release"
        instances = decode_instances(
            queries,
            self.categories,
            self.geometry,
            release=release,
            things_only=not release or panoptic,
        )
        return lambda: replace(pending_maps.wait_for_result(), instances=instances)

    def decode_with_confidence(self) -> tuple[Result, NDArray]:
        queries = self._compute_map_queries()
        class_maps = compute_class_maps(queries, self.categories, self.geometry)
        confidence_map = class_maps.compute_top_classes()[1].cpu().numpy()
        with self.head.runner.use_precision(mixed=False):
            return decode_maps(queries, self.categories, self.geometry), confidence_map

    def decode_tile(self) -> tuple[ClassMaps, Result]:
        queries = self._compute_map_queries()
        panoptic_result = decode_maps(queries, self.categories, self.geometry, semantic=False)
        return compute_class_maps(queries, self.categories, self.geometry), panoptic_result

    def compute_class_scores(self) -> Tensor:
        return compute_class_scores(self._compute_map_queries(), self.categories, self.geometry)
