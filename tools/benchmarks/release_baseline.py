"""The speed baseline: the authors' inference path, from a uint8 image to label maps.

Do not optimize it: it does the same work as the release, in the same precision.
"""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from tools.benchmarks.release_network import (
    ReleaseVocabulary,
    WeightScope,
    resize_bilinear,
    run_release_network,
)

TASKS = ("semantic", "panoptic")
UNUSED_KEY_PARTS = (".trunk.", ".sig2_adaptor.", ".text_model.", ".language_backbone.", ".tuner.")
type ReleaseSegment = tuple[int, int, bool]  # id, class, is thing


@dataclass
class ReleaseResult:
    """The outputs on the host. Those that were not requested are None.

    Attributes:
        labels: [H, W] class indices.
        panoptic_map: [H, W] segment ids.
        segments: The segments of `panoptic_map`.
        mask_logits: [queries, 4h, 4w].
        probabilities: [queries, classes + 1].
    """

    labels: np.ndarray | None = None
    panoptic_map: np.ndarray | None = None
    segments: list[ReleaseSegment] | None = None
    mask_logits: np.ndarray | None = None
    probabilities: np.ndarray | None = None


def _preprocess_image(image: np.ndarray, size: int, device: torch.device) -> Tensor:
    """Resize the longer side to `size`, and pad to a multiple of 16."""
    short_side = min(image.shape[:2])
    sides = [size if side == short_side else side * (size / short_side) for side in image.shape[:2]]
    rows, columns = (int(side * (size / max(sides)) + 0.5) for side in sides)
    resized = np.array(Image.fromarray(image).resize((columns, rows), Image.Resampling.BILINEAR))
    x = torch.from_numpy(resized).to(device).permute(2, 0, 1).contiguous() / 255
    return F.pad(x, (0, -columns % 16, 0, -rows % 16), value=0.5)[None]


def _merge_panoptic_segments(
    probabilities: Tensor, masks: Tensor, is_thing: Sequence[bool]
) -> tuple[Tensor, list[ReleaseSegment]]:
    """Merge the masks. Each `int(tensor)` synchronizes with the device, as in the release."""
    scores, labels = probabilities.max(-1)
    keep = (labels != len(is_thing)) & (scores > 0.01)
    canvas = torch.zeros(masks.shape[1:], dtype=torch.int32, device=masks.device)
    scores, labels, masks = scores[keep], labels[keep], masks[keep]
    segments: list[ReleaseSegment] = []
    stuff_ids: dict[int, int] = {}
    if len(masks) == 0:
        return canvas, segments
    assignments = (scores[:, None, None] * masks).argmax(0)
    for k in range(len(masks)):
        label, is_assigned, inside = int(labels[k]), assignments == k, masks[k] >= 0.5
        assigned_area, area, is_visible = (
            int(is_assigned.sum()),
            int(inside.sum()),
            is_assigned & inside,
        )
        if not (assigned_area and area and int(is_visible.sum())) or assigned_area / area < 0.8:
            continue
        if label not in stuff_ids:
            segments.append((len(segments) + 1, label, bool(is_thing[label])))
            if not is_thing[label]:
                stuff_ids[label] = len(segments)
        canvas[is_visible] = stuff_ids.get(label, len(segments))
    return canvas, segments


@contextmanager
def _configure_tf32(allowed: bool) -> Iterator[None]:
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    before = matmul.allow_tf32, cudnn.allow_tf32
    matmul.allow_tf32 = cudnn.allow_tf32 = allowed
    try:
        yield
    finally:
        matmul.allow_tf32, cudnn.allow_tf32 = before


class ReleaseBaseline:
    """The release's inference path. On a GPU it uses TF32, and bf16 for the backbone.

    Args:
        state: The "model" entry of eovsam.pth.
        device: The device to run on.
        fp32: Disable bf16 and TF32.
    """

    def __init__(self, state: Mapping[str, Tensor], device: str | torch.device, fp32: bool = False):
        self.device = torch.device(device)
        self.use_bf16 = self.device.type == "cuda" and not fp32
        self.weights = WeightScope(
            {
                key.replace(".original_blocks.", "."): value.to(self.device, torch.float32)
                for key, value in state.items()
                if not any(part in key for part in UNUSED_KEY_PARTS)
            }
        )

    def __call__(
        self,
        image: np.ndarray,
        size: int,
        vocabulary: ReleaseVocabulary,
        tasks: Collection[str] = TASKS,
        return_logits: bool = False,
    ) -> ReleaseResult:
        """Segment one image.

        Args:
            image: [H, W, 3] uint8 RGB.
            size: The longer side of the network input, in pixels.
            vocabulary: The classes.
            tasks: A subset of `TASKS`.
            return_logits: Also return the mask logits and probabilities.

        Returns:
            The outputs of `tasks`.

        Raises:
            ValueError: If `image` or `tasks` is invalid.
        """
        if image.dtype != np.uint8 or image.shape[2:] != (3,) or not set(tasks) <= set(TASKS):
            raise ValueError(f"`image` must be HxWx3 uint8, and `tasks` a subset of {TASKS}.")
        result, vocabulary = ReleaseResult(), vocabulary.to(self.device)
        with torch.no_grad(), _configure_tf32(self.use_bf16):
            pixels = _preprocess_image(image, size, self.device)
            logits, probabilities = run_release_network(
                self.weights, pixels, vocabulary, self.use_bf16
            )
            masks = resize_bilinear(logits[None], image.shape[:2])[
                0
            ].sigmoid()  # all 200, with padding
            if "semantic" in tasks:
                scores = torch.einsum("qk,qhw->khw", probabilities[:, :-1], masks)
                result.labels = scores.argmax(0).cpu().numpy()
            if "panoptic" in tasks:
                canvas, result.segments = _merge_panoptic_segments(
                    probabilities, masks, vocabulary.is_thing
                )
                result.panoptic_map = canvas.cpu().numpy()
        if return_logits:
            result.mask_logits, result.probabilities = (
                logits.cpu().numpy(),
                probabilities.cpu().numpy(),
            )
        return result


def find_golden_mismatches(model: ReleaseBaseline, path: Path) -> list[str]:
    """Compare the baseline with the output of the authors' code.

    Args:
        model: The baseline in fp32, with the synthetic weights.
        path: A file in `GOLDEN_IMAGES`.

    Returns:
        The names of the outputs whose error exceeds the conformance tolerance.
    """
    golden = dict(np.load(path))
    vocabulary = ReleaseVocabulary(
        torch.from_numpy(golden["siglip_text"]).float(),
        torch.from_numpy(golden["sam_text"]).float(),
        torch.from_numpy(golden["sam_tokens"]).float(),
        golden["names_per_class"].tolist(),
        torch.tensor(golden["is_seen"]),
        golden["is_thing"],
    )
    result = model(golden["image"], int(golden["size"]), vocabulary, return_logits=True)
    assert result.mask_logits is not None and result.segments is not None
    stride = tuple(slice(None, None, s) for s in json.loads(str(golden["strides"]))["mask_logits"])
    masks = abs(result.mask_logits[stride] - golden["mask_logits"]) / float(
        abs(golden["mask_logits"]).max()
    )
    probabilities = abs(result.probabilities - golden["probs"]) / golden["probs"].max()
    errors = {  # (error, limit)
        "mask_logits": (masks.max(), 1e-3),
        "probs, clear rows": (probabilities[golden["mask_margin"] > 2e-4].max(), 1e-3),
        "probs, all rows": (probabilities.max(), 0.1),
        "semantic_labels": ((result.labels != golden["semantic_labels"]).mean(), 1e-3),
        "panoptic_map": ((result.panoptic_map != golden["panoptic_map"]).mean(), 1e-3),
        "panoptic_segments": (not np.array_equal(result.segments, golden["panoptic_segments"]), 0),
    }
    return [name for name, (error, limit) in errors.items() if not error <= limit]
