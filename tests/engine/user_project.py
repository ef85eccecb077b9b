"""An example of a user's project, which adds a config key, a backbone, a loss and a dataset."""

import numpy as np
import torch
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.structures import BoxMode
from PIL import Image, ImageDraw
from torch import nn

from eovsam.modeling import Backbone, Features, find_backbone, register_backbone, register_loss


def add_my_config(cfg):
    cfg.LOSS.WEIGHTS.CENTER = 1.0
    cfg.MY_NOTE = "none"


@register_loss("center")
def compute_center_distance(pairs):
    return (pairs.boxes[..., :2] - pairs.target_boxes[:, :2]).square().sum(-1)


@register_backbone("patch-embedding")
class PatchEmbeddingBackbone(Backbone):
    """A seeded patch embedding, followed by one transformer layer."""

    sam_width, siglip_width = 24, 768
    text_tower = find_backbone("siglip2-dinov2").text_tower

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Conv2d(3, self.sam_width + self.siglip_width, 16, 16)
        self.encoder_layer = nn.TransformerEncoderLayer(792, 4, 16, batch_first=True)

    def forward(self, pixels):
        tokens = self.embed(pixels).permute(0, 2, 3, 1)
        tokens = self.encoder_layer(tokens.flatten(1, 2)).view_as(tokens)
        return Features(*tokens.split([self.sam_width, self.siglip_width], -1))


def register_box_dataset(name, directory):
    """Write two images of two boxes each, and register them as detectron2's standard dicts."""
    dataset_dicts = []
    for image_id in range(2):
        image, annotations = Image.new("RGB", (96, 64), "#d8d8c8"), []
        for class_index, color in enumerate(("red", "blue")):
            x0, y0 = 6 + 46 * class_index, 8 + 9 * image_id
            x1, y1 = x0 + 34, y0 + 34
            ImageDraw.Draw(image).rectangle([x0, y0, x1, y1], color)
            annotations.append(
                {
                    "bbox": [x0, y0, x1, y1],
                    "bbox_mode": BoxMode.XYXY_ABS,
                    "segmentation": [np.array([x0, y0, x1, y0, x1, y1, x0, y1], float).tolist()],
                    "category_id": class_index,
                }
            )
        path = directory / f"{image_id}.png"
        image.save(path)
        image_fields = {"file_name": str(path), "image_id": image_id, "height": 64, "width": 96}
        dataset_dicts.append(image_fields | {"annotations": annotations})
    DatasetCatalog.register(name, lambda: dataset_dicts)
    MetadataCatalog.get(name).thing_classes = ["red square", "blue square"]
