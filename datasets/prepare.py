"""Set up a benchmark in $DETECTRON2_DATASETS: python datasets/prepare.py NAME [--download]"""

import argparse
import sys

from eovsam.data.datasets.installation import install_dataset
from eovsam.data.datasets.sources import DATASET_SOURCES, SPLITS
from eovsam.errors import EovsamError

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Download, unpack, convert and verify a dataset.")
    parser.add_argument("name", type=str.lower, choices=DATASET_SOURCES)
    parser.add_argument("--download", action="store_true", help="download the missing files")
    parser.add_argument("--split", choices=SPLITS, help="download and verify only this split")
    parser.add_argument("--threads", type=int, default=0, help="default: one per core, up to 16")
    arguments = parser.parse_args()
    if arguments.threads < 0:
        parser.error(f"--threads must not be negative, got {arguments.threads}")
    splits = [arguments.split] if arguments.split else SPLITS
    try:
        counts = install_dataset(arguments.name, arguments.download, splits, arguments.threads)
    except (EovsamError, OSError) as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit("Interrupted. Run the command again to resume.")
    for benchmark_name, image_count in counts.items():
        print(f"{benchmark_name} is ready: {image_count:,} images")
