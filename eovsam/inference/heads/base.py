"""The base class of class heads."""

from dataclasses import dataclass

from eovsam.inference.postprocessing.semantic import CategoryMap


@dataclass(frozen=True)
class ClassHead:
    """A class list or a concept bank, encoded for one model. Each model defines its subclasses.

    Attributes:
        categories: The mapping from network classes to the caller's classes.
    """

    categories: CategoryMap

    @property
    def default_threshold(self) -> float | None:
        """The default minimum score of an open-set object, or None to use the model's."""
        return None

    def is_description(self, network_class: int) -> bool:
        """Return whether the objects of `network_class` are filtered by a parsed description."""
        return False
