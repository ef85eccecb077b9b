import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
from PIL import Image
from skimage import data

import eovsam

ROOT = Path(__file__).parents[1]


def test_wheel_has_all_files_and_runs_outside_checkout(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    ignore = shutil.ignore_patterns(".*", "__pycache__")
    source.mkdir()
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    for name in ("eovsam", "configs", "tools"):
        shutil.copytree(ROOT / name, source / name, symlinks=True, ignore=ignore)
    build = "pip", "wheel", "-q", "--no-deps", "--no-build-isolation", "-w", tmp_path, source
    subprocess.run([sys.executable, "-m", *build], check=True)
    (wheel,) = tmp_path.glob("*.whl")
    zipfile.ZipFile(wheel).extractall(site)

    def list_files(package):
        entries = package.walk(follow_symlinks=True)
        return {
            (directory / name).relative_to(package)
            for directory, _, names in entries
            for name in names
        }

    assert list_files(site / "eovsam") == list_files(source / "eovsam")
    assert {path.name.split("-")[0] for path in site.iterdir()} == {"eovsam"}

    Image.fromarray(data.chelsea()).save(tmp_path / "cat.png")
    program = "import eovsam.cli.main as m; print(m.__file__); m.app()"
    arguments = "segment", "cat.png", "--classes", "dog, cat", "--size", "224", "--output", "out"
    environment = os.environ | {"PYTHONPATH": str(site)}
    output = subprocess.check_output(
        [sys.executable, "-c", program, *arguments], cwd=tmp_path, env=environment, text=True
    )
    assert output.startswith(str(site))
    assert np.asarray(Image.open(tmp_path / "out/labels/cat.png"))[150, 225] == 1
    assert eovsam.__version__ in wheel.name
