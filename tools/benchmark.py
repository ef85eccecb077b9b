"""Benchmark the models, without detectron2: python tools/benchmark.py --size 512 --classes 150."""

import sys
from pathlib import Path

import numpy as np
from PIL import Image

ROOT = Path(__file__).resolve().parents[1]

if __name__ == "__main__":
    sys.path.insert(0, str(ROOT))
    from tools.benchmarks.main import main
    from tools.benchmarks.synthetic_weights import GOLDEN_IMAGES

    main([Image.fromarray(np.load(path)["resized"]) for path in GOLDEN_IMAGES])
