"""Convert the public sample sets that train lite's dense head. See docs/dense-head.md."""

import argparse
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from eovsam.data.datasets.benchmarks import get_datasets_root
from tools.lite_samples.ade_parts import convert_ade_parts
from tools.lite_samples.caltech_objects import convert_caltech_objects
from tools.lite_samples.faces import convert_faces
from tools.lite_samples.pascal_parts import convert_pascal_parts
from tools.lite_samples.samples import Repository, Sample, write_dataset
from tools.lite_samples.waterside import convert_waterside

ADE_PARTS_REPOSITORY = (
    "standing-on-giants/"
    "Few-Shot-Object-Part-Segmentation-via-Graph-Node-Representation-Learning-ICLR-26-"
)
# Each set's converter, and the commit of each GitHub repository that it reads.
SOURCES: dict[str, tuple[Callable[..., Iterator[Sample]], dict[str, str]]] = {
    "ade_parts": (
        convert_ade_parts,
        {ADE_PARTS_REPOSITORY: "29a7df0e1536874c8844ecbda123a9cc16b35a4d"},
    ),
    "caltech_objects": (
        convert_caltech_objects,
        {
            "jaimearroyo7/Animal_Recognition": "2549d3477280cd6414527142b7e3ee78b5c4a374",
            "lopezm94/Simple-Image-Classifier": "c1f14b555fa801247d7ef797b04eb776bc7033c9",
        },
    ),
    "faces": (
        convert_faces,
        {"anamikakolady/CelebAMask-Face-Parsing": "2501c452c2554e4aebd8ddeb377218dca311802e"},
    ),
    "pascal_parts": (
        convert_pascal_parts,
        {"twuilliam/pascal-part-py": "0957ba322d9d75cb2f98168f7f14cbd470eb98a4"},
    ),
    "waterside": (
        convert_waterside,
        {"smhassanerfani/atlantis": "63c4d8fb46b0cde2445966714525b9a77d2fd267"},
    ),
}


def clone_repository(name: str, commit: str, clones_directory: Path) -> Repository:
    """Clone the GitHub repository `name` into `clones_directory`, unless it is already there."""
    directory = clones_directory / name
    if not directory.exists():
        command = ["git", "clone", "--bare", f"https://github.com/{name}", str(directory)]
        subprocess.run(command, check=True)
    return Repository(directory, commit)


def main() -> None:
    """Write each set that is missing to `$DETECTRON2_DATASETS/lite_samples/NAME`."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", choices=SOURCES, help="default: all")
    arguments, root = parser.parse_args(), get_datasets_root() / "lite_samples"
    for name in arguments.names or SOURCES:
        if (root / name / "instances.json").exists():
            print(f"{root / name} already exists.")
            continue
        convert, commits = SOURCES[name]
        repositories = [clone_repository(*source, root / "clones") for source in commits.items()]
        write_dataset(convert(*repositories), root / name)
        print(f"Wrote {root / name}")


if __name__ == "__main__":
    main()
