"""Measure the CPU time of each labeling page and API request, on a small and a large image.

python tools/benchmark_requests.py [--model NAME] [--images 10000]
"""

import argparse
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fastapi.testclient import TestClient
from PIL import Image
from skimage import data

from eovsam import Segmenter
from eovsam.server.annotation.app import build_annotation_app
from eovsam.server.annotation.image_repository import ImageRepository
from eovsam.server.annotation.store import AnnotationStore
from eovsam.server.model_executor import ModelExecutor

IMAGE_WIDTHS, REPEAT_COUNT = (640, 4000), 3
CLASSES = "person, flag, helmet, space shuttle, cat"


class RequestTimer:
    """Sends requests and records the CPU time of each step.

    Args:
        client: A client of the annotation app.
    """

    def __init__(self, client: TestClient) -> None:
        self.client = client
        self.seconds: dict[str, list[float]] = defaultdict(list)

    @contextmanager
    def _time_step(self, step: str) -> Iterator[None]:
        start = time.process_time()
        yield
        self.seconds[step].append(time.process_time() - start)

    def _post_request(self, route: str, **request: Any) -> Any:
        return self.client.post(f"/api/{route}", **request).raise_for_status().json()

    def time_labeling(self, image_key: str, width: int) -> None:
        """Time the steps of labeling one image on the page.

        Args:
            image_key: The image's key in the project.
            width: Its width, in pixels.
        """

        def post_page_request(route: str, **body: Any) -> Any:
            return self._post_request(f"page/{route}", params=query, json=body)

        query = {"image_key": image_key}
        with self._time_step("open an image"):
            fingerprint = self.client.get("/api/page/fingerprint", params=query).json()
            self.client.get("/api/page/preview", params=query).raise_for_status()
        with self._time_step("first masks"):
            post_page_request("model/suggestions", threshold=0.4)
        with self._time_step("another threshold"):
            suggestions = post_page_request("model/suggestions", threshold=0.3)
        with self._time_step("add by a box"):
            post_page_request(
                "model/select", box=[width * x for x in (0.3, 0.03, 0.6, 0.3)], threshold=0.3
            )
        with self._time_step("save a checked image"):
            update = {
                "edit_id": "check",
                "base_revision": 0,
                "photo": fingerprint,
                "checked": True,
                "objects": [item | {"id": str(index)} for index, item in enumerate(suggestions)],
            }
            self.client.put("/api/page/annotations", params=query, json=update).raise_for_status()
        with self._time_step("export it as COCO"):
            job = post_page_request(
                "exports",
                format="coco_instances",
                scope="image",
                image_key=image_key,
                threshold=0.3,
            )
            while job["state"] == "running":
                time.sleep(0.2)
                job = self.client.get(f"/api/page/exports/{job['id']}").json()
            assert job["state"] == "ready", job

    def time_api(self, image: bytes, width: int) -> None:
        """Time the segment and select routes.

        Args:
            image: An encoded image.
            width: Its width, in pixels.
        """
        files = {"image": image}
        with self._time_step("/api/segment"):
            self._post_request("segment", data={"classes": CLASSES}, files=files)
        for step, x in (("/api/select", 0.4), ("/api/select again", 0.8)):
            with self._time_step(step):
                self._post_request(
                    "select", data={"point": f"{width * x},{width * 0.6}"}, files=files
                )

    def time_listing(self) -> None:
        """Time the request that lists the project's images."""
        with self._time_step("list the directory"):
            self.client.get("/api/page/project").raise_for_status()

    def print_timings(self, title: str) -> None:
        """Print the median time of each step, and clear the records.

        Args:
            title: The first column of each line.
        """
        for step, seconds in self.seconds.items():
            print(f"{title}\t{step}\t{statistics.median(seconds):.2f} s")
        self.seconds.clear()


def main() -> None:
    """Time every request in a temporary project."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="lite")
    parser.add_argument("--images", type=int, default=10_000, help="size of the listed directory")
    arguments = parser.parse_args()
    executor = ModelExecutor(Segmenter.from_pretrained(arguments.model))
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        app = build_annotation_app(
            executor, ImageRepository(directory), AnnotationStore(directory / "labels")
        )
        with TestClient(app, base_url="http://127.0.0.1") as client:
            timer = RequestTimer(client)
            client.post("/api/page/classes", json={"text": CLASSES}).raise_for_status()
            for width in IMAGE_WIDTHS:
                image = Image.fromarray(data.astronaut()).resize((width, width * 3 // 4))
                for repeat in range(REPEAT_COUNT):  # distinct bytes avoid cache hits
                    path = directory / f"{width}-{repeat}.jpg"
                    image.save(path, quality=90 + repeat)
                    timer.time_labeling(path.name, width)
                    timer.time_api(path.read_bytes(), width)
                timer.print_timings(f"{image.width}x{image.height}")
            for index in range(arguments.images):
                (directory / f"{index}.jpg").touch()
            timer.time_listing()
            timer.print_timings(f"{arguments.images} images")


if __name__ == "__main__":
    main()
