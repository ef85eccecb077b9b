"""`./run quickstart`: segment sample images with `lite`, then fine-tune it on synthetic shapes."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import skimage

from eovsam.data.datasets.synthetic_shapes import get_shapes_overrides, write_shapes
from eovsam.evaluation.tables import format_summary_table

REPOSITORY_ROOT = Path(__file__).resolve().parents[1]
IMAGE_NAMES = ("astronaut.png", "chelsea.png", "coffee.png", "motorcycle_left.png", "rocket.jpg")
CLASSES = "person, cat, cup, spoon, table, motorcycle, flag, rocket, tower, sky, floor, shelf"


def _run_script(script: str, *arguments: object) -> None:
    """Run a script of this repository, and exit with its status if it fails."""
    command = [sys.executable, str(REPOSITORY_ROOT / script), *map(str, arguments)]
    if status := subprocess.run(command, check=False).returncode:
        sys.exit(status)


def _run_train_net(work_directory: Path, run_name: str, *flags: str) -> dict[str, Any]:
    """Run train_net.py on the shapes in `work_directory`, and return its results.json entry."""
    output_directory = work_directory / run_name
    _run_script(
        "tools/train_net.py",
        *("--config", "quickstart.yaml", *flags),
        *("OUTPUT_DIR", output_directory, "FEATURE_CACHE.DIR", work_directory / "features"),
        *get_shapes_overrides(work_directory),
    )
    (report,) = json.loads((output_directory / "results.json").read_text()).values()
    return report


def main() -> None:
    """Run the demo, and print the scores before and after fine-tuning."""
    output_directory = Path("output/quickstart").resolve()
    image_paths = [Path(skimage.__file__).parent / "data" / name for name in IMAGE_NAMES]
    print("== Segmenting sample images with lite", flush=True)
    demo_flags = "--classes", CLASSES, "--output", output_directory, "--overwrite"
    _run_script("demo/demo.py", *image_paths, *demo_flags)

    reports = {}
    with tempfile.TemporaryDirectory() as directory:
        work_directory = Path(directory)
        write_shapes(work_directory, "train", 24)
        write_shapes(work_directory, "test", 8)
        print("\n== Evaluating lite on synthetic shapes", flush=True)
        reports["shapes, before training"] = _run_train_net(work_directory, "before", "--eval-only")
        print("\n== Fine-tuning lite on synthetic shapes", flush=True)
        reports["shapes, after training"] = _run_train_net(work_directory, "after")
    print(f"\n{format_summary_table(reports)}\n")
    print(f"The overlays of the sample images are in {output_directory / 'overlays'}")


if __name__ == "__main__":
    main()
