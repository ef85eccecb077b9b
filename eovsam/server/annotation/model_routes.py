"""The page's routes that run the model. None of them writes to the store."""

from fastapi import APIRouter

from eovsam.server.annotation.attention import AttentionResponse, render_attention_maps
from eovsam.server.annotation.image_repository import ImageRepository
from eovsam.server.annotation.point_prompts import (
    SelectionRequest,
    resolve_selection,
)
from eovsam.server.annotation.refinement import RefinementRequest, refine_mask
from eovsam.server.annotation.schemas import FrozenModel, NamedMask, PredictedObject, RleMask, Score
from eovsam.server.annotation.suggestions import ObjectSuggester


class SuggestionRequest(FrozenModel):
    """A request for the suggestions whose score reaches `threshold`."""

    threshold: Score


class AttentionRequest(SuggestionRequest):
    """A request for the heatmaps of the object `target`."""

    target: NamedMask


def build_model_router(repository: ImageRepository, suggester: ObjectSuggester) -> APIRouter:
    """Build the routes for suggestions, point and box prompts, and attention maps.

    Args:
        repository: The project's images.
        suggester: Provides the model and the store.

    Returns:
        A router with the prefix `/model`.
    """
    router, executor, store = APIRouter(prefix="/model"), suggester.executor, suggester.store

    @router.post("/suggestions")
    def get_suggestions(image_key: str, request: SuggestionRequest) -> list[PredictedObject]:
        image_file, classes = repository.resolve_key(image_key), store.load_settings().classes
        with executor.reserve_memory(image_file):
            return suggester.predict_all_classes(image_file, classes, request.threshold)

    @router.post("/select")
    def select_object(image_key: str, request: SelectionRequest) -> NamedMask | None:
        image_file = repository.resolve_key(image_key)
        with executor.reserve_memory(image_file):
            return resolve_selection(suggester, image_file, request)

    @router.post("/refine")
    def refine_object(image_key: str, request: RefinementRequest) -> RleMask:
        image_file = repository.resolve_key(image_key)
        with executor.reserve_memory(image_file):
            return refine_mask(executor, image_file, request)

    @router.post("/attention")
    def get_attention_maps(image_key: str, request: AttentionRequest) -> AttentionResponse:
        image_file, classes = repository.resolve_key(image_key), store.load_settings().classes
        with executor.reserve_memory(image_file):
            return render_attention_maps(
                suggester, image_file, classes, request.threshold, request.target
            )

    return router
