"""A network small enough for fast tests, and random inputs for it."""

import re
import zlib

import torch
import torch.nn.functional as F

from eovsam.checkpoint.frozen import FrozenParts
from eovsam.modeling import EOVSAM, Backbone
from eovsam.modeling.backbones import hiera
from eovsam.modeling.backbones.hiera import WINDOW_SIZES
from eovsam.modeling.losses.criterion import Criterion
from eovsam.modeling.losses.point_sampling import RandomPointSampler
from eovsam.modeling.spec import Architecture
from eovsam.structures.encoded_vocabulary import EncodedVocabulary
from eovsam.structures.predictions import Features
from eovsam.structures.targets import Targets
from eovsam.training.module import TrainingModule
from eovsam.training.optimizers import build_optimizer
from eovsam.training.step import TrainStep

ARCHITECTURE = Architecture(
    backbone="siglip2-dinov2",
    width=32,
    mask_width=16,
    feed_forward_width=32,
    heads=4,
    encoder_layers=1,
    decoder_layers=2,
    queries=9,
    sam3_parts=False,
    prompt_attention=False,
    cdt=False,
    local_queries=True,
)


def create_generator(seed):
    return torch.Generator().manual_seed(seed)


def build_vocabulary():
    """Return two thing classes, the first with a synonym, and two stuff classes."""
    is_thing = torch.tensor([True, True, False, False])
    embeddings = F.normalize(torch.randn(5, 768, generator=create_generator(0)))
    return EncodedVocabulary(torch.tensor([0, 0, 1, 2, 3]), is_thing, is_thing, embeddings)


def encode_names_randomly(names):
    """Replace SigLIP's text encoder with a fixed random unit vector for each name."""
    generators = (create_generator(zlib.crc32(name.encode())) for name in names)
    return F.normalize(torch.stack([torch.randn(768, generator=g) for g in generators]))


class MeanColorBackbone(Backbone):
    """A fixed random projection of each patch's mean color."""

    sam_width, siglip_width = 384, 768

    def forward(self, pixels):
        colors = F.avg_pool2d(pixels - 0.5, 16).permute(0, 2, 3, 1)
        projections = (
            torch.randn(3, width, generator=create_generator(width)) for width in (384, 768)
        )
        return Features(*(colors @ projection for projection in projections))


def build_example(seed, target_count, shape=(48, 64)):
    """Return a training example in which each target is a set of patches of one random color."""
    generator = create_generator(seed)
    grid_shape = shape[0] // 16, shape[1] // 16
    segment_map = torch.randint(target_count + 1, grid_shape, generator=generator)
    segment_map = segment_map.repeat_interleave(16, 0).repeat_interleave(16, 1)
    labels = torch.randint(4, (target_count,), generator=generator)
    colors = torch.randint(256, (target_count + 1, 3), generator=generator, dtype=torch.uint8)
    masks = segment_map == torch.arange(1, target_count + 1)[:, None, None]
    return {"image": colors[segment_map].permute(2, 0, 1), "targets": Targets(labels, masks)}


def draw_fixed_points(*shape, device):
    """Replace `torch.rand`, returning the same points for every mask."""
    return torch.rand(shape[-2:], generator=create_generator(1)).expand(shape)


def build_train_step(sampler=None, learning_rate=1e-3, dtype=torch.float32, **options):
    """Return a `TrainStep` for a deterministically initialized tiny model."""
    torch.manual_seed(0)
    criterion = Criterion(sampler=sampler or RandomPointSampler(64, draw_fixed_points))
    model = EOVSAM(ARCHITECTURE, MeanColorBackbone(), criterion)
    return TrainStep(
        TrainingModule(model, build_vocabulary(), dtype),
        build_optimizer(model, learning_rate, 1e-4),
        max_targets=ARCHITECTURE.queries,
        scale_losses=dtype == torch.float16,
        **options,
    )


def get_layer_losses(losses, name):
    """Return the loss `name` of each decoder layer, as a tensor."""
    return torch.tensor(
        [loss for key, loss in losses.items() if re.fullmatch(rf"loss_{name}(_\d)?", key)]
    )


def truncate_trunks(monkeypatch):
    """Make `lite` load with one block of each type, which speeds up tracing for ONNX export."""

    def load_truncated_backbone(parts, name, load_backbone=FrozenParts.load_backbone):
        monkeypatch.setattr(hiera, "WINDOW_SIZES", WINDOW_SIZES)
        backbone = load_backbone(parts, name)
        del backbone.dino.trunk.blocks[1:], backbone.siglip_vision.trunk.blocks[1:]
        if sam2 := getattr(backbone, "sam2", None):
            del sam2.trunk.blocks[6:10]  # these have the same structure as blocks 4 and 5
            truncated_sizes = *WINDOW_SIZES[:2], WINDOW_SIZES[2][:3], WINDOW_SIZES[3]
            monkeypatch.setattr(hiera, "WINDOW_SIZES", truncated_sizes)
        return backbone

    monkeypatch.setattr(FrozenParts, "load_backbone", load_truncated_backbone)
