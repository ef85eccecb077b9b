"""Synthetic images with known object masks, made from scikit-image's sample images."""

import numpy as np
from PIL import Image
from skimage import data

SCENE_HEIGHT, SCENE_WIDTH = 320, 416
EYE, CUP = data.retina(), data.coffee()[:, 80:480]


def build_scene(background, *objects, diameter=72):
    """Paste each (texture, x, y) as a disc, and return the image and the discs' masks."""
    image = np.array(Image.fromarray(background).convert("RGB").resize((SCENE_WIDTH, SCENE_HEIGHT)))
    rows, columns = np.ogrid[:SCENE_HEIGHT, :SCENE_WIDTH]
    masks, radius = [], diameter / 2
    for texture, x, y in objects:
        mask = np.hypot(columns - x - radius, rows - y - radius) < radius - 1
        patch = np.array(Image.fromarray(texture).convert("RGB").resize((diameter, diameter)))
        image[mask] = patch[mask[y : y + diameter, x : x + diameter]]
        masks.append(mask)
    return image, masks


def compute_iou(actual, expected):
    return (actual & expected).sum() / (actual | expected).sum()
