"""Video encoding."""

from fractions import Fraction

import av
import pytest
from PIL import Image

from eovsam.data.io.video import VideoFrame
from eovsam.export.video import write_video


def test_write_video_tags_the_matrix_it_uses(tmp_path):
    red = Image.new("RGB", (32, 32), "red")
    write_video([VideoFrame(red, Fraction(0), Fraction(10))], tmp_path / "a.mp4")
    with av.open(tmp_path / "a.mp4") as container:
        (frame,) = container.decode()
    assert (frame.colorspace, frame.color_primaries, frame.color_trc, frame.color_range) == (1,) * 4
    yuv = [bytes(plane)[0] for plane in frame.planes]
    assert yuv == pytest.approx([63, 102, 240], abs=2)  # BT.601's red is 81, 90, 240
