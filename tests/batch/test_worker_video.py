"""Video inputs of a batch job."""

import csv
import json
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image
from skimage import data

from eovsam.data.io.video import VideoFrame, read_frames
from eovsam.errors import InputError
from eovsam.export.video import write_video
from eovsam.inference import pipeline
from eovsam.visualization.colors import get_object_color
from tests.synthetic_data import build_synthetic_result

TIMESTAMPS = [Fraction(n, 10) for n in (0, 1, 5)]
ARGUMENTS = "clip.MOV", "--classes", "person, cat", "--output", "out"


def read_frame_segments(frame_index):
    path = Path(f"out/segments/clip.mp4/{frame_index:06d}.json")
    return json.loads(path.read_bytes())["segments"]


@pytest.fixture
def clip(segment_command):
    arrays = data.chelsea(), data.astronaut(), data.chelsea()[:, ::-1]
    images = [Image.fromarray(array).resize((300, 200)) for array in arrays]
    write_video(map(VideoFrame, images, TIMESTAMPS, [Fraction(10)] * 3, strict=True), "clip.MOV")


def test_video_overlay_preserves_timestamps_and_object_colors(segment_command, clip):
    segment_command(*ARGUMENTS)
    frames = zip(read_frames("clip.MOV"), read_frames("out/overlays/clip.mp4"), strict=True)
    for frame_index, ((input_frame, overlay_frame), class_index) in enumerate(
        zip(frames, (1, 0, 1), strict=True)
    ):
        assert overlay_frame.time == TIMESTAMPS[frame_index]
        largest = max(read_frame_segments(frame_index), key=lambda segment: segment["area"])
        assert largest["class_index"] == class_index
        mask = (
            np.asarray(Image.open(f"out/segments/clip.mp4/00000{frame_index}.png")) == largest["id"]
        )
        tint = (
            2 * np.asarray(overlay_frame.image, float)
            - np.asarray(input_frame.image.convert("L"))[..., None]
        )
        assert np.median(tint[mask], 0) == pytest.approx(get_object_color(largest["id"]), abs=15)


@pytest.fixture
def squares(segment_command, monkeypatch):
    """A video of two crossing checkerboards. The mock alternates their ids and misses one once."""
    frames = []
    for frame_index in range(8):
        pixels = np.zeros((96, 160, 3), np.uint8)
        checkerboard = 80 + (np.indices((32, 32)) // 2).sum(0)[..., None] % 2 * 175
        pixels[8:40, 8 * frame_index :][:, :32] = checkerboard
        pixels[56:88, 120 - 8 * frame_index :][:, :32] = checkerboard
        frames.append(VideoFrame(Image.fromarray(pixels), Fraction(frame_index, 10), Fraction(10)))
    write_video(frames, "clip.MOV")
    decoded_frames = [frame.image for frame in read_frames("clip.MOV")]

    def predict_squares(image):
        frame_index, masks = decoded_frames.index(image.original), np.zeros((2, 96, 160), bool)
        masks[0, 8:40, 8 * frame_index :][:, :32] = frame_index != 3
        masks[1, 56:88, 120 - 8 * frame_index :][:, :32] = True
        objects = zip((2, 1) if frame_index % 2 else (1, 2), (0, 0), masks, strict=True)
        return build_synthetic_result(("person", "cat"), objects, image.original)

    monkeypatch.setattr(
        pipeline.Pipeline, "run_batch", lambda _, images: list(map(predict_squares, images))
    )
    monkeypatch.setitem(pipeline.BATCH_SIZES, "cpu", 3)


def test_video_resume_preserves_object_ids(segment_command, squares):
    segment_command(*ARGUMENTS, "--no-overlays")
    for directory in ("labels", "segments"):
        for path in Path("out", directory, "clip.mp4").glob("00000[3-7].*"):
            path.unlink()
    assert "1 segmented" in segment_command(*ARGUMENTS, "--no-overlays", "--format", "csv")
    with open("out/csv/objects.csv", encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 15
    assert {(row["id"], row["y0"]) for row in rows} == {("1", "8"), ("2", "56")}
    assert rows[-1]["image"] == "clip.MOV/000007"
    assert "1 done before" in segment_command(*ARGUMENTS, "--no-overlays")


def test_video_blur_persists_in_frame_with_missed_object(segment_command, squares):
    segment_command(*ARGUMENTS, "--high-recall")
    assert "1 drawn again" in segment_command(*ARGUMENTS, "--blur")
    for frame_index, frame in enumerate(read_frames("out/blurred/clip.mp4")):
        square = np.asarray(frame.image.convert("L"), float)[12:36, 8 * frame_index + 4 :][:, :18]
        assert np.abs(np.diff(square)).mean() < 10  # unblurred, it is 87
    assert "1 done before" in segment_command(*ARGUMENTS, "--blur")
    assert "1 drawn again" in segment_command(*ARGUMENTS, "--high-recall", "--boxes")


def test_video_blur_follows_corrections_and_omits_video_without_objects(segment_command, squares):
    segment_command(*ARGUMENTS, "--blur")
    for path in Path("out/segments/clip.mp4").glob("*.png"):
        Image.new("L", (160, 96)).save(path)
    assert "1 file left out" in segment_command(*ARGUMENTS, "--blur")
    assert not [path for path in Path("out").glob("*/*.mp4") if path.is_file()]
    assert "1 done before" in segment_command(*ARGUMENTS, "--blur")
    Image.new("L", (160, 96), 1).save("out/segments/clip.mp4/000007.png")
    assert "1 drawn again" in segment_command(*ARGUMENTS, "--blur")
    *_, last_frame = read_frames("out/blurred/clip.mp4")
    assert np.abs(np.diff(np.asarray(last_frame.image.convert("L"), float))).max() < 10


def test_video_resume_reuses_stored_frames(mocked_command, clip):
    mocked_command(*ARGUMENTS)
    overlay, label_path = Path("out/overlays/clip.mp4"), Path("out/labels/clip.mp4/000001.png")
    original_bytes, mtime = overlay.read_bytes(), label_path.stat().st_mtime_ns
    overlay.unlink()
    Path("out/labels/clip.mp4/000002.png").unlink()
    assert "1 segmented" in mocked_command(*ARGUMENTS)
    assert (overlay.read_bytes(), label_path.stat().st_mtime_ns) == (original_bytes, mtime)
    assert "1 done before" in mocked_command(*ARGUMENTS)


def test_read_frames_applies_display_rotation(tmp_path):
    with av.open(tmp_path / "rotated.mp4", "w") as container:
        stream = container.add_stream("h264", 10, width=64, height=32)
        stream.set_display_rotation(90)  # counterclockwise
        right_half_white = np.repeat([0, 255], 32).astype(np.uint8)[None].repeat(32, 0)
        container.mux(stream.encode(av.VideoFrame.from_ndarray(right_half_white, "gray")))
        container.mux(stream.encode())
    (frame,) = read_frames(tmp_path / "rotated.mp4")
    assert frame.image.size == (32, 64)
    assert frame.image.getpixel((16, 5))[0] > 200


def test_video_corrupt_is_reported_and_skipped(segment_command):
    Path("clip.MOV").write_text("not a video")
    output = segment_command("images", *ARGUMENTS, exit_code=1)
    assert "Cannot read" in output
    assert "1 segmented, 1 could not" in output


@pytest.mark.parametrize("name", ["truncated.mkv", "truncated.avi"])
def test_read_frames_truncated_video_raises(tmp_path, name):
    path = tmp_path / name
    with av.open(path, "w") as container:
        stream = container.add_stream("mpeg4", 10, width=64, height=64)
        for pixels in np.random.default_rng(0).integers(256, size=(40, 64, 64), dtype=np.uint8):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "gray")))
        container.mux(stream.encode())
    assert len(list(read_frames(path))) == 40
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 6 // 10])
    with pytest.raises(InputError, match=name):
        list(read_frames(path))
