"""Helpers that check on a CPU whether code can be captured as a CUDA graph."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from eovsam.checkpoint.hub import resolve_source
from eovsam.checkpoint.stored_model import PRETRAINED_SOURCES, read_model_file
from eovsam.modeling import EOVSAM, find_backbone
from eovsam.modeling.spec import Architecture
from eovsam.structures.encoded_vocabulary import EncodedVocabulary

ARCHITECTURES = {
    "eovsam": Architecture(),
    "lite": read_model_file(resolve_source(PRETRAINED_SOURCES["lite"])).spec.architecture,
}


def build_model_and_inputs(name, device):
    """Return the model `name` with one block per trunk and dummy weights, pixels and text."""
    arch = ARCHITECTURES[name]
    with torch.device(device), torch.no_grad():
        backbone = find_backbone(arch.backbone)()
        for module in backbone.modules():
            if isinstance(getattr(module, "blocks", None), torch.nn.Sequential):
                del module.blocks[1:]  # all blocks have the same structure
        for module in backbone.modules():
            for key, meta_parameter in module.named_parameters(recurse=False):
                setattr(module, key, torch.nn.Parameter(torch.ones(meta_parameter.shape)))
        model = EOVSAM(arch, backbone).eval().requires_grad_(False)
        flags, sam_embeddings = torch.zeros(3, dtype=torch.bool), torch.empty(4, 256)
        siglip_embeddings = torch.empty(4, backbone.siglip_width)
        vocabulary = EncodedVocabulary(
            torch.zeros(4).long(), flags, flags, siglip_embeddings, sam_embeddings, sam_embeddings
        )
        return model, torch.zeros(2, 3, 32, 64), model.prepare_text(vocabulary)


class HostUploadRecorder(TorchDispatchMode):
    """Records in `operators` each operation that would be a host-to-device copy on a GPU."""

    def __init__(self):
        super().__init__()
        self.operators = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if "lift_fresh" in str(operator):  # creates a tensor from Python values
            self.operators.append(operator)
        return operator(*args, **(kwargs or {}))
