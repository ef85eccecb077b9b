"""The frozen part of a dense head's training step, and its disk cache."""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from eovsam.modeling.dense_head.context import ImageContext
from eovsam.modeling.eovsam import EOVSAM
from eovsam.structures.encoded_vocabulary import EncodedVocabulary
from eovsam.structures.predictions import Prediction
from eovsam.training.dense_head.frozen_features import FeatureLoader
from eovsam.training.feature_cache import FeatureCache
from eovsam.utils.state_dict import StateDict, compute_fingerprint

TRAINED_PREFIXES = ("dense_head.network.", "dense_head.decoder.")


class ContextEncoder:
    """Runs the frozen backbone and queries on whole images, as inference does.

    Args:
        model: A network with a dense head.
        vocabulary: The queries' training classes, without tables, on the model's device.
        cache: If given, features and contexts are read from it and written to it.
    """

    def __init__(
        self, model: EOVSAM, vocabulary: EncodedVocabulary, cache: FeatureCache | None
    ) -> None:
        assert model.dense_head is not None
        self.model, self.head = model, model.dense_head
        self.vocabulary = vocabulary
        self._loader = FeatureLoader(model, cache)
        self.device = vocabulary.is_thing.device
        self._context_key = self._compute_context_key()

    def _compute_context_key(self) -> str:
        """Return a cache key for the weights that a context depends on."""
        state = self.model.get_trained_state()
        frozen = {key: x.cpu() for key, x in state.items() if not key.startswith(TRAINED_PREFIXES)}
        settings = self.model.postprocessing
        counts = settings.proposals, settings.patch_proposals
        return f"context-2 {counts} {compute_fingerprint(frozen)}"

    def _predict_queries(self, image: Tensor) -> Prediction:
        self.model.eval()
        features, pixels = self._loader.load_features(image)
        return self.model(pixels, self.vocabulary, features=features)

    @torch.no_grad()
    def encode_image(self, image: Tensor) -> ImageContext:
        """Compute or load the dense head's input.

        Args:
            image: [rows, columns, 3] uint8 RGB, at the inference size and without padding.

        Returns:
            The context, in fp32 on the model's device.
        """

        def compute_context() -> StateDict:
            prediction = self.model.add_patch_proposals(self._predict_queries(image))
            layout, settings = self.model.backbone.sam_layout, self.model.postprocessing
            return self.head.encode_context(prediction, layout, settings)._asdict()

        return ImageContext(**self._loader.load_tensors(image, self._context_key, compute_context))

    @torch.no_grad()
    def fit_mean_object_embedding(self, images: Iterable[Tensor]) -> None:
        """Set the head's mean object embedding, which centers the embeddings of every context.

        Args:
            images: At least one image, as for `encode_image`.
        """
        embeddings, weights = [], []
        for prediction in map(self._predict_queries, images):
            assert prediction.features and prediction.aggregation_weights is not None
            patches = prediction.features.siglip[0].flatten(0, 1)
            embeddings.append(F.normalize(prediction.aggregation_weights[0].float() @ patches))
            weights.append(1 - prediction.sam_logits[0, -1].float().softmax(-1)[:, -1])
        mean = F.normalize(torch.cat(weights), p=1, dim=0) @ torch.cat(embeddings)
        self.head.mean_object_embedding.copy_(mean)
        self._context_key = self._compute_context_key()
