"""Decoding a video into display-ready frames."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from os import PathLike
from pathlib import Path
from typing import Any

from PIL import Image, ImageOps

from eovsam.data.io.images import check_image_size
from eovsam.data.io.tone_mapping import HDR_TRANSFERS, apply_tone_mapping
from eovsam.errors import InputError

VIDEO_SUFFIXES = (
    *(".3g2", ".3gp", ".asf", ".avi", ".f4v", ".flv", ".m2t", ".m2ts", ".m2v", ".m4v", ".mkv"),
    *(".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".mxf", ".ogv", ".ts", ".vob", ".webm", ".wmv"),
)
DEFAULT_FRAME_RATE = Fraction(25)  # frames per second, as in FFmpeg
BT709_CODE = 1  # ITU-T H.273 code for the BT.709 matrix, primaries and transfer function
WIDE_GAMUT_PRIMARIES = (9, 11, 12)  # H.273 codes for BT.2020, DCI-P3 and Display P3


@dataclass(frozen=True)
class VideoFrame:
    """One frame of a video.

    Attributes:
        image: SDR RGB, with the display rotation applied and square pixels.
        time: Seconds since the first frame.
        frame_rate: The video's average rate, in frames per second.
    """

    image: Image.Image
    time: Fraction
    frame_rate: Fraction


@contextmanager
def _open_video(path: str | PathLike[str]) -> Iterator[tuple[Any, Any]]:
    """Yield the container and its first video stream. FFmpeg errors become `InputError`."""
    import av

    try:
        # Pass an open file, because FFmpeg would interpret some paths as URLs.
        with open(path, "rb") as file, av.open(file, "r") as container:
            if not container.streams.video:
                raise InputError(f"Cannot read {path}: it has no video stream.")
            stream = container.streams.video[0]
            if stream.codec_context is None:
                raise InputError(f"Cannot read {path}: its codec is unknown.")
            check_image_size(stream.codec_context.width, stream.codec_context.height, str(path))
            yield container, stream
    except av.InvalidDataError as error:
        raise InputError(f"Cannot read {path}: it is corrupt, truncated or not a video.") from error
    except (av.FFmpegError, OSError) as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}") from error


def _get_declared_seconds(container: Any, stream: Any) -> float:
    """Return the duration in the file header, or 0 if FFmpeg has only an estimate."""
    if container.format.name == "avi":  # FFmpeg shortens `duration` to fit a truncated file
        return float(stream.frames * stream.time_base)
    if "matroska" in container.format.name:
        return (container.duration or 0) / 1e6
    return 0


def _validate_and_count_frames(path: str | PathLike[str]) -> int:
    """Count the displayed frames without decoding. Raise `InputError` if the file is truncated.

    FFmpeg itself treats the end of a truncated file as the end of the video.
    """
    with _open_video(path) as (container, video_stream):
        frame_count = 0
        end_seconds = 0.0
        max_gap_seconds = 0.0
        for packet in container.demux():
            ticks = packet.dts if packet.pts is None else packet.pts
            if ticks is not None:
                packet_end = float((ticks + (packet.duration or 0)) * packet.time_base)
                if frame_count > 1:
                    max_gap_seconds = max(max_gap_seconds, packet_end - end_seconds)
                end_seconds = max(end_seconds, packet_end)
            # Trimming without re-encoding leaves frames that are decoded but not displayed.
            if packet.stream_index == video_stream.index and packet.size and not packet.is_discard:
                frame_count += 1
        file_size = Path(path).stat().st_size
        entries = (entry for stream in container.streams for entry in stream.index_entries)
        if any(entry.pos + entry.size > file_size for entry in entries):
            raise InputError(f"Cannot read {path}: it is truncated at {end_seconds:.1f} s.")
        declared_seconds = _get_declared_seconds(container, video_stream)
        # A screen recording may display its last frame for a duration that it does not store.
        if end_seconds + max_gap_seconds + 0.25 < 0.99 * declared_seconds:
            raise InputError(
                f"Cannot read {path}: it is truncated at {end_seconds:.1f} of "
                f"{declared_seconds:.1f} s."
            )
        return frame_count


def count_frames(path: Path) -> int | None:
    """Count a video's frames without decoding them.

    Args:
        path: Video file.

    Returns:
        The number of frames that `read_frames` yields, or None if it would reject the file.
    """
    try:
        return _validate_and_count_frames(path) or None
    except InputError:
        return None


def _to_sdr_image(frame: Any, size: tuple[int, int], reformatter: Any) -> Image.Image:
    if frame.color_trc in HDR_TRANSFERS:
        from av.video.reformatter import Interpolation

        # Tone mapping would amplify the rounding errors of FFmpeg's fast conversion.
        flags = Interpolation.BILINEAR | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT
        rgb = reformatter.reformat(frame, *size, "rgb24", interpolation=flags)
        return apply_tone_mapping(rgb.to_image(), frame.color_trc)
    primaries = BT709_CODE if frame.color_primaries in WIDE_GAMUT_PRIMARIES else None
    return reformatter.reformat(frame, *size, "rgb24", dst_color_primaries=primaries).to_image()


def read_frames(path: str | PathLike[str]) -> Iterator[VideoFrame]:
    """Decode a video lazily.

    Args:
        path: Video file.

    Yields:
        Frames in presentation order, all of the first frame's size. If the video changes its
        aspect ratio, later frames are letterboxed.

    Raises:
        InputError: If the file is unreadable or has no frames. A truncated file raises before the
            first frame.
    """
    from av.video.reformatter import VideoReformatter

    _validate_and_count_frames(path)
    with _open_video(path) as (container, stream):
        declared_rate = stream.average_rate or stream.guessed_rate or DEFAULT_FRAME_RATE
        frame_rate = Fraction(declared_rate.numerator, declared_rate.denominator)
        reformatter = VideoReformatter()  # caches its conversion tables between frames
        start_time = None
        for index, frame in enumerate(container.decode(stream)):
            time = index / frame_rate if frame.pts is None else frame.pts * frame.time_base
            size = round(frame.width * (stream.sample_aspect_ratio or 1)), frame.height
            check_image_size(*size, str(path))
            image = _to_sdr_image(frame, size, reformatter).rotate(frame.rotation, expand=True)
            if start_time is None:
                start_time, output_size = time, image.size
            if image.size != output_size:
                image = ImageOps.pad(image, output_size)
            yield VideoFrame(image, time - start_time, frame_rate)
        if start_time is None:
            raise InputError(f"Cannot read {path}: it has no frames.")
