"""Encoding frames as an H.264 video."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from os import PathLike
from pathlib import Path

import numpy as np

from eovsam.data.io.video import BT709_CODE, VideoFrame
from eovsam.export.file_modes import DEFAULT_FILE_MODE, create_file
from eovsam.utils.atomic_files import write_atomically

TICKS_PER_SECOND = 90_000
LIMITED_RANGE_CODE = 1  # FFmpeg's color range with luma from 16 to 235


@contextmanager
def open_video_writer(
    path: str | PathLike[str], comment: str = "", mode: int = DEFAULT_FILE_MODE
) -> Iterator[Callable[[VideoFrame], None]]:
    """Open an MP4 file for H.264 video in BT.709, without audio.

    Args:
        path: Output file. It is replaced atomically when the context exits without an error.
        comment: The container's `comment` metadata.
        mode: The file's permission bits, before the umask.

    Yields:
        A function that encodes one frame at its timestamp.
    """
    import av

    stream = None
    last_tick = -1
    reformatter = av.video.reformatter.VideoReformatter()

    def write_frame(frame: VideoFrame) -> None:
        nonlocal stream, last_tick
        width, height = frame.image.size
        # Players expect 4:2:0 chroma subsampling, which requires even dimensions.
        pixels = np.pad(np.asarray(frame.image), ((0, height % 2), (0, width % 2), (0, 0)), "edge")
        if stream is None:
            stream = container.add_stream("h264", frame.frame_rate, {"preset": "veryfast"})
            codec = stream.codec_context
            codec.height, codec.width = pixels.shape[:2]
            codec.pix_fmt, codec.time_base = "yuv420p", Fraction(1, TICKS_PER_SECOND)
            codec.colorspace = codec.color_primaries = codec.color_trc = BT709_CODE
            codec.color_range = LIMITED_RANGE_CODE
        yuv_frame = reformatter.reformat(
            av.VideoFrame.from_ndarray(pixels, "rgb24"),
            format="yuv420p",
            dst_colorspace="itu709",
            dst_color_range=LIMITED_RANGE_CODE,
        )
        yuv_frame.pts = last_tick = max(round(frame.time * TICKS_PER_SECOND), last_tick + 1)
        yuv_frame.time_base = Fraction(1, TICKS_PER_SECOND)
        container.mux(stream.encode(yuv_frame))

    with (
        write_atomically(Path(path)) as temporary_path,
        create_file(temporary_path, mode) as file,
        av.open(file, "w", "mp4") as container,
    ):
        container.metadata["comment"] = comment
        yield write_frame
        if stream:
            container.mux(stream.encode())


def write_video(frames: Iterable[VideoFrame], path: str | PathLike[str]) -> None:
    """Encode frames as an MP4 file with `open_video_writer`.

    Args:
        frames: Frames in presentation order, consumed lazily.
        path: Output file.
    """
    with open_video_writer(path) as write_frame:
        for frame in frames:
            write_frame(frame)
