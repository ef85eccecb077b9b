"""Tests of the executor's memory limits."""

import io
import threading
import weakref

from PIL import Image

from eovsam.server import model_executor
from eovsam.server.model_executor import ModelExecutor


def encode_png(side, color):
    buffer = io.BytesIO()
    Image.new("L", (side, side), color).save(buffer, "PNG")
    return buffer.getvalue()


def test_image_cache_is_bounded_by_bytes(segmenter, monkeypatch):
    monkeypatch.setattr(model_executor, "IMAGE_CACHE_BYTES", 100_000)
    executor = ModelExecutor(segmenter)
    references = [weakref.ref(executor.read_image(encode_png(100, color))) for color in range(3)]
    assert [reference() is not None for reference in references] == [False, True, True]
    oversized_reference = weakref.ref(executor.read_image(encode_png(200, 0)))
    assert oversized_reference() is None


def test_large_image_waits_until_it_can_run_alone(segmenter, monkeypatch):
    monkeypatch.setattr(model_executor, "MAX_CONCURRENT_PIXELS", 3000)
    executor, started_event = ModelExecutor(segmenter), threading.Event()

    def process_large_image():
        with executor.reserve_memory(encode_png(100, 0)):
            started_event.set()

    with executor.reserve_memory(encode_png(10, 0)), executor.reserve_memory(encode_png(10, 1)):
        threading.Thread(target=process_large_image).start()
        assert not started_event.wait(0.1)
    assert started_event.wait(60)
