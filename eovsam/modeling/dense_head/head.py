"""The dense head as one module: from the queries' prediction to scored masks for each name."""

from collections.abc import Sequence

import torch
from torch import nn

from eovsam.modeling.dense_head.context import ImageContext, encode_image_context
from eovsam.modeling.dense_head.exhaustive import preselect_classes
from eovsam.modeling.dense_head.network import DenseNetwork
from eovsam.modeling.dense_head.object_decoder import ObjectDecoder
from eovsam.modeling.dense_head.proposals import add_patch_proposals, merge_decoder_queries
from eovsam.modeling.spec import PostprocessingSettings
from eovsam.runtime.cuda_graphs import map_in_graph_branches
from eovsam.structures.candidates import Candidates
from eovsam.structures.class_table import ClassTable, NounTable
from eovsam.structures.encoded_vocabulary import EncodedVocabulary
from eovsam.structures.predictions import MaskProposals, Prediction


class DenseHead(nn.Module):
    """Finds the objects, parts and stuff of a class list. It runs in fp32, without autocast.

    Args:
        siglip_width: The number of channels of F_siglip.

    Attributes:
        network: Predicts each class's mask and presence.
        decoder: Turns those into scored instances.
        mean_object_embedding: [siglip_width], the mean embedding of confident proposals. It is
            estimated before training, and stored with the weights.
    """

    def __init__(self, siglip_width: int) -> None:
        super().__init__()
        self.network = DenseNetwork()
        self.decoder = ObjectDecoder()
        self.mean_object_embedding = nn.Buffer(torch.zeros(siglip_width))

    def encode_context(
        self, prediction: Prediction, layout: Sequence[int], settings: PostprocessingSettings
    ) -> ImageContext:
        """Compute the class-independent inputs of one image, which training can cache.

        Args:
            prediction: The queries' output without targets, as a batch of one. If it has
                `patch_proposals`, they are added to the decoder's proposals.
            layout: The backbone's `sam_layout`.
            settings: Gives the number of proposals.

        Returns:
            The context.
        """
        proposals = merge_decoder_queries(prediction, settings.proposals)
        if prediction.patch_proposals is not None:
            patch = MaskProposals(*(tensor[0] for tensor in prediction.patch_proposals))
            proposals = add_patch_proposals(proposals, patch, settings.patch_proposals)
        return encode_image_context(prediction, proposals, layout, self.mean_object_embedding)

    def _predict_candidates(
        self,
        context: ImageContext,
        table: ClassTable,
        nouns: NounTable,
        settings: PostprocessingSettings,
    ) -> Candidates:
        rows = preselect_classes(context, table, settings.max_classes)
        dense = self.network(context, table.select_classes(rows), nouns)
        candidates = self.decoder(context, dense, settings)
        return candidates._replace(classes=rows[candidates.classes])

    def forward(
        self,
        prediction: Prediction,
        layout: Sequence[int],
        vocabulary: EncodedVocabulary,
        settings: PostprocessingSettings,
    ) -> tuple[Candidates, ...]:
        """Predict the candidates of each image of a batch.

        Args:
            prediction: The queries' output without targets.
            layout: The backbone's `sam_layout`.
            vocabulary: The classes, with `class_table` and `noun_table`.
            settings: The slot counts and thresholds.

        Returns:
            For each image, a number of candidates that depends only on `settings` and on the class
            count. Their classes are rows of `class_table`, and unused slots have score 0.
        """
        table, nouns = vocabulary.class_table, vocabulary.noun_table
        assert table is not None and nouns is not None

        def predict_image(index: int) -> Candidates:
            context = self.encode_context(prediction.select_image(index), layout, settings)
            return self._predict_candidates(context, table, nouns, settings)

        boxes = prediction.boxes
        return tuple(map_in_graph_branches(predict_image, range(boxes.shape[0]), boxes.device))
