"""Helpers that write synthetic weights in the formats of the published checkpoints."""

import argparse

import torch

from tools.benchmarks.synthetic_weights import read_manifest

RADIO_FILE_NAME = "c-radio_v4-h_half.pth.tar"


def get_eovsam_rows(layout):
    """Return the manifest rows of one variant of eovsam.pth.

    "as_saved" has every tensor. "wrapped" omits the `tuner` tensors. In addition, "plain" removes
    `original_blocks.` from the keys, and "no_radio" omits C-RADIO and SigLIP 2. "current" is what
    the authors' latest code saves: "plain" without the DINOv3 heads.
    """
    rows = read_manifest("eovsam")
    if layout != "as_saved":
        rows = [row for row in rows if ".tuner." not in row["key"]]
    if layout == "current":
        rows = [row for row in rows if "dino_v3_7b" not in row["key"]]
    if layout in ("plain", "current"):
        return [row | {"key": row["key"].replace("original_blocks.", "")} for row in rows]
    if layout == "no_radio":
        return [row for row in rows if row["origin"] not in ("radio", "siglip2")]
    return rows


def save_eovsam(tensors, path):
    """Save `tensors` as detectron2's checkpointer does, and return `path`."""
    torch.save({"model": tensors, "trainer": {"hooks": {}}, "iteration": 44999}, path)
    return path


def save_radio(tensors, path):
    """Save `tensors` in the format of NVIDIA's C-RADIO file, and return `path`."""
    torch.save({"state_dict": tensors, "args": argparse.Namespace(dtype=torch.float32)}, path)
    return path
