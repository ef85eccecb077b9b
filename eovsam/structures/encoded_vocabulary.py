"""The text embeddings and class flags that the network takes as input."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.export import register_dataclass

from eovsam.structures.class_table import ClassTable, NounTable


@dataclass(frozen=True)
class EncodedVocabulary:
    """A vocabulary after text encoding. Each synonym of a class is a separate name.

    The field names are also the input names of exported ONNX graphs.

    Attributes:
        class_of_name: [names] int64, the class index of each name.
        is_seen: [classes] bool, whether the class was in the training vocabulary.
        is_thing: [classes] bool, whether the class is a thing rather than stuff.
        siglip_embeddings: [names, siglip_width], L2-normalized SigLIP text embeddings.
        sam_embeddings: [names, width], embeddings from SAM 3's text encoder.
        prompt_tokens: [tokens, width], SAM 3's token embeddings of all names, concatenated.
        class_table: The classes that the dense head scores. If None, the head does not run.
        noun_table: The lexicon, which is required with `class_table`.
    """

    class_of_name: Tensor
    is_seen: Tensor
    is_thing: Tensor
    siglip_embeddings: Tensor
    sam_embeddings: Tensor | None = None
    prompt_tokens: Tensor | None = None
    class_table: ClassTable | None = None
    noun_table: NounTable | None = None

    def __len__(self) -> int:
        return len(self.is_seen)

    def to(self, device: torch.device) -> EncodedVocabulary:
        """Move the tensors to a device.

        Args:
            device: The target device.

        Returns:
            A new vocabulary on `device`.
        """
        tensors = {name: value for name, value in vars(self).items() if value is not None}
        return replace(self, **{name: tensor.to(device) for name, tensor in tensors.items()})

    def reduce_synonym_logits(self, name_logits: Tensor) -> Tensor:
        """Take the maximum logit over the synonyms of each class.

        Args:
            name_logits: [..., names].

        Returns:
            Class logits [..., classes].
        """
        class_count = self.is_seen.shape[0]  # `len` would become a constant in an exported graph
        if not torch.compiler.is_exporting() and len(self.class_of_name) == class_count:
            return name_logits
        logits = name_logits.new_full((*name_logits.shape[:-1], class_count), -torch.inf)
        return logits.scatter_reduce(
            -1, self.class_of_name.expand_as(name_logits), name_logits, "amax"
        )


register_dataclass(EncodedVocabulary)  # so that it can be an input of a CUDA graph
