"""The model-independent interface to a network's output for one image."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from dataclasses import dataclass

from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from eovsam.inference.postprocessing.candidate_selection import select_objects
from eovsam.inference.postprocessing.semantic import CategoryMap, ClassMaps
from eovsam.inference.resizing import ImageGeometry
from eovsam.structures.candidates import Candidates
from eovsam.structures.result import Result

MAP_TASKS = ("semantic", "panoptic")
TASKS = (*MAP_TASKS, "instance")

# The weights of the geometric ensemble for (seen, unseen) classes.
type EnsembleWeightPair = tuple[float, float]


@dataclass(frozen=True)
class ImagePrediction(ABC):
    """The network's output for one image and one class list. It can be decoded repeatedly.

    Attributes:
        image: The image at its original size.
        geometry: The image's extent within the network input.
        categories: The mapping from network classes to the caller's classes.
    """

    image: Image.Image
    geometry: ImageGeometry
    categories: CategoryMap

    @abstractmethod
    def generate_candidates(self, threshold: float) -> Candidates:
        """Generate the scored masks from which open-set objects are selected.

        Args:
            threshold: Candidates with a lower score may be omitted.

        Returns:
            The candidates, at mask resolution.
        """

    def select_objects(self, threshold: float) -> Candidates:
        """Select the objects of an open-set result, without waiting for the device if possible.

        Args:
            threshold: The minimum score.

        Returns:
            One mask per thing and one per stuff class, by descending score, on any device. Unused
            slots with score 0 may follow.
        """
        return select_objects(self.generate_candidates(threshold), self.categories, threshold)

    @abstractmethod
    def start_decoding(
        self, tasks: Collection[str], ensemble_weights: EnsembleWeightPair | None = None
    ) -> Callable[[], Result]:
        """Enqueue the work of `decode` on the device, without waiting for it where possible.

        Args:
            tasks: A subset of `TASKS`.
            ensemble_weights: Overrides the model's weights. SAM 3 ignores it.

        Returns:
            A function that waits for the device and returns the result.
        """

    def decode(self, tasks: Collection[str] = MAP_TASKS) -> Result:
        """Decode each task independently, as benchmarks define it.

        Args:
            tasks: A subset of `TASKS`.

        Returns:
            The result at the original image size.
        """
        return self.start_decoding(tasks)()

    @abstractmethod
    def decode_with_confidence(self) -> tuple[Result, NDArray]:
        """Decode the semantic and panoptic maps, with the confidence of the semantic labels.

        Returns:
            The result, and a float32 confidence map of any resolution that spans the image.
        """

    @abstractmethod
    def decode_tile(self) -> tuple[ClassMaps, Result]:
        """Decode the image as one tile of a larger image.

        Returns:
            The semantic scores before the argmax, and the panoptic result.
        """

    @abstractmethod
    def compute_class_scores(self) -> Tensor:
        """Compute the dense semantic scores, whose argmax is the exhaustive label map.

        Returns:
            [classes, H, W] float32 scores at the original image size.
        """
