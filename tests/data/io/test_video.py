"""Video decoding: truncation, color conversion and tone mapping."""

from fractions import Fraction

import av
import numpy as np
import pytest

from eovsam.data.io.video import count_frames, read_frames
from eovsam.errors import InputError

NOISE_FRAMES = np.random.default_rng(0).integers(256, size=(100, 32, 32), dtype=np.uint8)


def write_noise_video(path, ticks=range(100), **options):
    """Write at 10 ticks per second. MP4 hides negative times by an edit list, as trimming does."""
    with av.open(path, "w", options=options) as container:
        stream = container.add_stream("mpeg4", 10, width=32, height=32)
        for tick, pixels in zip(ticks, NOISE_FRAMES, strict=False):
            frame = av.VideoFrame.from_ndarray(pixels, "gray")
            frame.pts = tick
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


@pytest.mark.parametrize("name", ["a.mp4", "a.mov"])
def test_read_frames_skips_losslessly_trimmed_frames(tmp_path, name):
    path = write_noise_video(tmp_path / name, range(-11, 9))
    assert [frame.time for frame in read_frames(path)] == [Fraction(n, 10) for n in range(9)]
    assert count_frames(path) == 9


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi"])
def test_read_frames_accepts_timestamp_gaps_and_late_start(tmp_path, name):
    path = write_noise_video(tmp_path / name, [50, 51, 52, 90, 200])
    assert len(list(read_frames(path))) == count_frames(path) == 5


@pytest.mark.parametrize("percent", [50, 90])
@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi"])
def test_read_frames_rejects_truncated_file_before_first_frame(tmp_path, name, percent):
    options = {"movflags": "faststart"} if name == "a.mp4" else {}
    path = write_noise_video(tmp_path / name, **options)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * percent // 100])
    with pytest.raises(InputError, match="is truncated at"):
        next(read_frames(path))


def write_solid_color_video(path, rgb, luma_weights, tags, full_range=False):
    """Write one frame of the color `rgb` in [0, 1], converted by H.273's equations."""
    red_weight, blue_weight = luma_weights
    luma = np.dot(rgb, (red_weight, 1 - red_weight - blue_weight, blue_weight))
    chroma = (rgb[2] - luma) / (2 - 2 * blue_weight), (rgb[0] - luma) / (2 - 2 * red_weight)
    if full_range:
        codes = 1023 * luma, *(512 + 1023 * c for c in chroma)
    else:
        codes = 64 + 876 * luma, *(512 + 896 * c for c in chroma)
    frame = av.VideoFrame(32, 32, "yuv420p10le")
    for plane, code in zip(frame.planes, codes, strict=True):
        plane.update(np.full(plane.buffer_size // 2, round(code), "<u2"))
    with av.open(path, "w") as container:
        stream = container.add_stream("ffv1", 10, width=32, height=32, pix_fmt="yuv420p10le")
        for tagged in (stream.codec_context, frame):
            tagged.colorspace, tagged.color_primaries, tagged.color_trc = tags
            tagged.color_range = 2 if full_range else 1
        container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def read_pixel(path):
    (frame,) = read_frames(path)
    return frame.image.getpixel((16, 16))


BT709_LUMA_WEIGHTS, BT2020_LUMA_WEIGHTS = (0.2126, 0.0722), (0.2627, 0.0593)
HLG_TAGS, PQ_TAGS = (9, 9, 18), (9, 9, 16)  # H.273 matrix, primaries and transfer


@pytest.mark.parametrize("full_range", [False, True])
def test_read_frames_uses_tagged_matrix_and_range(tmp_path, full_range):
    path = write_solid_color_video(
        tmp_path / "a.mkv", (0.8, 0.2, 0.4), BT709_LUMA_WEIGHTS, (1, 1, 1), full_range
    )
    assert read_pixel(path) == pytest.approx((204, 51, 102), abs=3)


def test_read_frames_converts_wide_gamut_sdr(tmp_path):
    # BT.2087's matrix maps BT.709's (0.8, 0.4, 0.4) to this, with a gamma of 2.4.
    path = write_solid_color_video(
        tmp_path / "a.mkv", (0.689, 0.445, 0.411), BT2020_LUMA_WEIGHTS, (9, 9, 1)
    )
    assert read_pixel(path) == pytest.approx((204, 102, 102), abs=4)


@pytest.mark.parametrize(
    ("tags", "signals"), [(HLG_TAGS, (0.38, 0.75, 0.85, 1)), (PQ_TAGS, (0.38, 0.58, 0.65, 0.75))]
)
def test_tone_mapping_preserves_mid_gray_and_highlights(tmp_path, tags, signals):
    """`signals` are BT.2408's gray card (26 nits) and white (203 nits), then two highlights."""
    paths = (
        write_solid_color_video(tmp_path / "a.mkv", [s] * 3, BT2020_LUMA_WEIGHTS, tags)
        for s in signals
    )
    gray, white, bright, brightest = (read_pixel(path)[1] for path in paths)
    assert gray == pytest.approx(255 * (26 / 203) ** (1 / 2.4), abs=4)
    assert 215 < white < bright < brightest


@pytest.mark.parametrize(
    ("tags", "rgb", "expected"),
    [(HLG_TAGS, (0.55, 0.4, 0.3), (175, 111, 84)), (PQ_TAGS, (0.46, 0.4, 0.33), (176, 113, 75))],
)
def test_tone_mapping_matches_ffmpeg_below_highlights(tmp_path, tags, rgb, expected):
    """`expected` is from PyAV's `to_image(dst_color_trc=1, dst_color_primaries=1)`."""
    path = write_solid_color_video(tmp_path / "a.mkv", rgb, BT2020_LUMA_WEIGHTS, tags)
    assert read_pixel(path) == pytest.approx(expected, abs=7)
