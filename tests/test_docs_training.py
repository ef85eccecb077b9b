"""Every command in docs/train.md and docs/evaluate.md runs, with these substitutions only.

- Steps: `SHORT_RUN_OVERRIDES` is appended.
- Model: `TINY_MODEL_OVERRIDES` is appended, and a config or command that names MODEL.WEIGHTS gets
  such a model instead, as do the scoring tools.
- Data: each dataset has one or two small synthetic images, and `SMALL_DATA_OVERRIDES` is appended.
  The scoring tools get `--start 0`, so that they score the only image.
- Cluster: every host is this machine and every GPU a CPU process, at most two on a host. The
  documented counts are checked without processes. HOST is the loopback address and 29500 a free
  port. SLURM's commands are mocks, and wandb is offline.
"""

import json
import re
import runpy
import shlex
import shutil
import sys
from itertools import pairwise
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from PIL import Image

from eovsam import Segmenter
from eovsam.checkpoint.safetensors_format import read_checkpoint
from eovsam.engine import EOVSAMTrainer, default_argument_parser
from eovsam.engine.config import load_config
from eovsam.engine.schedule import scale_schedule
from eovsam.structures.vocabulary import load_builtin_vocabulary, load_label_table
from tests.engine.forked_scripts import ForkedScript
from tests.engine.helpers import (
    MEAN_COLOR_OVERRIDES,
    REPOSITORY_ROOT,
    build_arguments,
    find_free_port,
    read_results,
    run_train_net,
    use_offline_wandb,
    wait_for_all,
)
from tests.engine.mock_slurm import submit_job

SHORT_RUN_OVERRIDES = ["SOLVER.MAX_ITER", "2"]
TINY_MODEL_OVERRIDES = [
    *map(str, MEAN_COLOR_OVERRIDES),
    *"""
    MODEL.NETWORK.SAM3_PARTS false  MODEL.NETWORK.PROMPT_ATTENTION false  MODEL.NETWORK.CDT false
    MODEL.NETWORK.WIDTH 16  MODEL.NETWORK.MASK_WIDTH 8  MODEL.NETWORK.FEED_FORWARD_WIDTH 16
    MODEL.NETWORK.HEADS 2  MODEL.NETWORK.ENCODER_LAYERS 1  MODEL.NETWORK.QUERIES 4
    MODEL.NETWORK.SIZE 32  MODEL.NETWORK.TEMPLATES photo  LOSS.POINTS 16
    MODEL.DEVICE cpu  MODEL.PRECISION fp32
    """.split(),  # noqa: SIM905
]
SMALL_DATA_OVERRIDES = ["INPUT.IMAGE_SIZE", "32", "DATALOADER.NUM_WORKERS", "0"]
IMAGE_WIDTH, IMAGE_HEIGHT = 640, 32  # a wide image has few tokens at the paper's sizes
GPU_COUNT_OPTIONS = "--num-gpus", "--nproc-per-node", "--gpus-per-node"
HOST_COUNT_OPTIONS = "--num-machines", "--nnodes", "--nodes"
MAX_GPUS_PER_HOST = 2


def read_command_blocks():
    """Return a pytest parameter for each sequence of commands that share a working directory."""
    parameters = []
    for page in ("train.md", "evaluate.md"):
        text = (REPOSITORY_ROOT / "docs" / page).read_text().replace("\\\n", "")
        for block in re.findall(r"^```sh\n(.*?)^```", text, re.M | re.S):
            block = block.replace("[--resume] [KEY VALUE ...]", "--resume")
            commands = [shlex.split(line, comments=True) for line in block.splitlines()]
            parameters.append(pytest.param(commands, id=f"{page}-{len(parameters)}"))
    return parameters


def write_image(path, left_value, right_value):
    path.parent.mkdir(parents=True, exist_ok=True)
    row = np.repeat(np.uint8([left_value, right_value]), IMAGE_WIDTH // 2, 0)
    Image.fromarray(np.repeat(row[None], IMAGE_HEIGHT, 0)).save(path)


def write_photo(path):
    write_image(path, (200, 150, 120), (90, 130, 200))


def write_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))


def write_coco_split(root, split, image_id, suffix=""):
    stem, coco = f"{image_id:012d}", load_builtin_vocabulary("coco_panoptic")
    class_ids = [int(row["raw_id"]) for row in load_label_table("coco_panoptic")]
    write_photo(root / f"coco/{split}2017/{stem}.jpg")
    write_image(root / f"coco/panoptic_{split}2017/{stem}.png", (1, 0, 0), (2, 0, 0))
    segments = [{"id": 1, "category_id": 1}, {"id": 2, "category_id": 187}]
    content = {
        "images": [{"id": image_id, "file_name": f"{stem}.jpg"}],
        "annotations": [
            {"image_id": image_id, "file_name": f"{stem}.png", "segments_info": segments}
        ],
        "categories": [
            {"id": class_id, "name": name, "isthing": int(is_thing)}
            for class_id, name, is_thing in zip(class_ids, coco.labels, coco.is_thing, strict=True)
        ],
    }
    write_json(root / f"coco/annotations/panoptic_{split}2017{suffix}.json", content)


def write_sample_set(directory):
    size = {"width": IMAGE_WIDTH, "height": IMAGE_HEIGHT}
    polygon = [[0, 0, 320, 0, 320, 32, 0, 32]]
    for index in range(2):
        write_photo(directory / f"images/{index}.jpg")
    content = {
        "images": [{"id": index, "file_name": f"{index}.jpg"} | size for index in range(2)],
        "annotations": [
            {"id": index, "image_id": index, "category_id": 1, "segmentation": polygon}
            for index in range(2)
        ],
        "categories": [{"id": 1, "name": "person"}],
    }
    write_json(directory / "instances.json", content)


@pytest.fixture(scope="module")
def datasets_root(tmp_path_factory):
    root = tmp_path_factory.mktemp("benchmarks")
    write_coco_split(root, "train", 1)
    write_coco_split(root, "train", 2, "_things_only")
    write_coco_split(root, "val", 3)
    for split in ("training", "validation"):
        write_photo(root / f"ADEChallengeData2016/images/{split}/a.jpg")
        write_image(root / f"ADEChallengeData2016/annotations/{split}/a.png", 13, 18)
    voc_directory = root / "VOCdevkit/VOC2012"
    write_photo(voc_directory / "JPEGImages/a.jpg")
    write_image(voc_directory / "SegmentationClass/a.png", 15, 0)
    (voc_directory / "ImageSets/Segmentation").mkdir(parents=True)
    (voc_directory / "ImageSets/Segmentation/val.txt").write_text("a\n")
    return root


@pytest.fixture(scope="module")
def tiny_weights(shapes, tmp_path_factory):
    directory = tmp_path_factory.mktemp("tiny_model")
    run_train_net(*build_arguments(shapes, directory, *TINY_MODEL_OVERRIDES, "SOLVER.MAX_ITER", 1))
    return directory / "model_final.safetensors"


def get_option_count(command, options):
    """Return the value of whichever of `options` is in `command`, or 1."""
    return next((int(value) for option, value in pairwise(command) if option in options), 1)


def limit_gpu_count(command):
    """Apply `MAX_GPUS_PER_HOST` to the GPU count, and to the one-host reference of the schedule."""
    options = *GPU_COUNT_OPTIONS, "SOLVER.REFERENCE_WORLD_SIZE"
    return command[:1] + [
        str(min(int(word), MAX_GPUS_PER_HOST)) if previous_word in options else word
        for previous_word, word in pairwise(command)
    ]


def check_documented_process_count(command, cfg):
    """Check that the documented number of processes gets a valid, correctly scaled schedule."""
    host_count = get_option_count(command, HOST_COUNT_OPTIONS)
    world_size = host_count * get_option_count(command, GPU_COUNT_OPTIONS)
    EOVSAMTrainer.check_config(cfg, world_size)
    scale = host_count if cfg.SOLVER.REFERENCE_WORLD_SIZE else 1
    solver_cfg = scale_schedule(cfg, world_size).SOLVER
    assert cfg.SOLVER.IMS_PER_BATCH * scale == solver_cfg.IMS_PER_BATCH
    assert cfg.SOLVER.MAX_ITER // scale == solver_cfg.MAX_ITER


def start_hosts(command):
    """Start `./run ...` once for each host that it names, with that host's rank."""
    port = str(find_free_port())
    command = [word.replace("HOST", "127.0.0.1").replace("29500", port) for word in command]
    command = [str(REPOSITORY_ROOT / word) if word.endswith(".py") else word for word in command]
    program = {
        "python": [],
        "torchrun": ["-m", "torch.distributed.run"],
        "eovsam": ["-m", "eovsam"],
    }
    argv = program[command[1]] + command[2:]
    for count_flag, rank_flag in (
        ("--num-machines", "--machine-rank"),
        ("--nnodes", "--node-rank"),
    ):
        if count_flag in argv:
            host_count, index = int(argv[argv.index(count_flag) + 1]), argv.index(rank_flag) + 1
            return [
                ForkedScript([*argv[:index], rank, *argv[index + 1 :]])
                for rank in range(host_count)
            ]
    return [ForkedScript(argv)]


def run_engine_command(command, tiny_weights):
    """Run a command that trains or evaluates, and check the files that it writes."""
    config_index = command.index("--config")
    args = default_argument_parser().parse_args(command[config_index:])
    overrides = SHORT_RUN_OVERRIDES + TINY_MODEL_OVERRIDES + SMALL_DATA_OVERRIDES
    cfg = load_config(args.config_file, args.opts)
    if cfg.MODEL.WEIGHTS:
        overrides += ["MODEL.WEIGHTS", str(tiny_weights)]
    output_directory = Path(cfg.OUTPUT_DIR)
    shutil.rmtree(output_directory, ignore_errors=True)  # the commands of a block are alternatives
    is_training = not (args.eval_only or command[1:3] == ["eovsam", "evaluate"])
    if is_training:
        check_documented_process_count(command, cfg)

    command = limit_gpu_count(command)
    if command[0] == "sbatch":
        options = command[1 : command.index("tools/train.sbatch")]
        processes = submit_job(Path("bin").absolute(), options, command[config_index:] + overrides)
    else:
        processes = start_hosts(command + overrides)
    log = wait_for_all(processes)[0]

    if args.dry_run:
        assert "Expected duration" in log
        assert not list(output_directory.glob("*.safetensors"))
        return
    if cfg.DATASETS.TEST:  # each test set has one image, and most commands have more processes
        assert {report["images"] for report in read_results(output_directory).values()} == {1}
    if is_training:
        final_path = output_directory / "model_final.safetensors"
        expected_step_count = 1 if cfg.SOLVER.REFERENCE_WORLD_SIZE else 2
        assert read_checkpoint(final_path).trainer["steps"] == expected_step_count
        for step in (999, 1999):  # the periodic checkpoints of a full run
            shutil.copy(final_path, output_directory / f"model_{step:07d}.safetensors")


def run_tool(command, monkeypatch):
    assert command[:2] == ["./run", "python"]
    arguments = [
        str(path) for word in command[3:] for path in (sorted(Path().glob(word)) or [word])
    ]
    if "--start" in arguments:
        arguments[arguments.index("--start") + 1] = "0"
    for word in arguments:
        if word.endswith("/") and not Path(word).exists():
            write_sample_set(Path(word))
    monkeypatch.setattr(sys, "argv", [command[2], *arguments])
    runpy.run_path(REPOSITORY_ROOT / command[2], run_name="__main__")


@pytest.mark.parametrize("commands", read_command_blocks())
def test_documented_commands_run(commands, datasets_root, tiny_weights, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DETECTRON2_DATASETS", str(datasets_root))
    use_offline_wandb(monkeypatch, tmp_path)
    for command in commands:
        if "--config" in command:
            run_engine_command(command, tiny_weights)
            continue
        with monkeypatch.context() as patch:
            if "score_" in command[2]:
                segmenter = Segmenter.from_pretrained(tiny_weights, device="cpu", precision="fp32")
                patch.setattr(Segmenter, "from_pretrained", Mock(return_value=segmenter))
            run_tool(command, patch)
