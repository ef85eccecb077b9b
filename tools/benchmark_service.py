"""Compare the throughput and responses of one and many clients of a running `eovsam serve`.

python tools/benchmark_service.py [--address URL] [--clients 16] [--requests 16] [--rounds 3]

The two client counts alternate, so that changes in machine load affect both. With `--pid`, the
clock is that process's CPU time (Linux only), which is nearly independent of other processes.
"""

import argparse
import io
import os
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx2
from numpy.typing import NDArray
from PIL import Image
from skimage import data

IMAGE_LOADERS = data.astronaut, data.chelsea, data.coffee, data.rocket
CLASS_LISTS = "person, cat, cup, rocket", "voc20"


def _encode_jpeg(pixels: NDArray, width: int) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(pixels).resize((width, width * 3 // 4)).save(buffer, "JPEG", quality=90)
    return buffer.getvalue()


def _read_clock_seconds(pid: int | None) -> float:
    if pid is None:
        return time.perf_counter()
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def main() -> None:
    """Run the rounds and print the median throughput ratio."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--address", default="http://127.0.0.1:8000")
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--requests", type=int, default=16, help="per client count and round")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--width", type=int, default=640, help="image width in pixels")
    parser.add_argument("--pid", type=int, help="process ID of the service")
    arguments = parser.parse_args()
    token = os.environ.get("EOVSAM_TOKEN")
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    client = httpx2.Client(base_url=arguments.address, headers=headers, timeout=None)
    images = [_encode_jpeg(load_image(), arguments.width) for load_image in IMAGE_LOADERS]

    def request_segmentation(index: int) -> bytes:
        form = {"classes": CLASS_LISTS[index // len(images) % len(CLASS_LISTS)]}
        files = {"image": images[index % len(images)]}
        return client.post("/api/segment", data=form, files=files).raise_for_status().content

    indices, ratios, mismatch_count = range(arguments.requests), [], 0
    expected = list(map(request_segmentation, indices))  # also warms up the service
    for round_index in range(arguments.rounds):
        rates = {}
        for client_count in sorted((1, arguments.clients), reverse=round_index % 2 == 1):
            start = _read_clock_seconds(arguments.pid)
            with ThreadPoolExecutor(client_count) as pool:
                responses = list(pool.map(request_segmentation, indices))
            rates[client_count] = len(indices) / (_read_clock_seconds(arguments.pid) - start)
            mismatch_count += sum(a != b for a, b in zip(responses, expected, strict=True))
        ratios.append(rates[arguments.clients] / rates[1])
        print(", ".join(f"{count} clients: {rate:.2f} images/s" for count, rate in rates.items()))
    print(f"Median ratio {statistics.median(ratios):.2f}; {mismatch_count} responses differ.")


if __name__ == "__main__":
    main()
