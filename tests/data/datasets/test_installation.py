"""datasets/prepare.py, against a loopback server with small archives of the published layouts."""

import hashlib
import io
import json
import re
import runpy
import shlex
import shutil
import sys
import tarfile
import threading
import zipfile
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from filelock import FileLock
from PIL import Image
from scipy.io import savemat

from eovsam.data.datasets import download
from eovsam.data.datasets.benchmarks import BENCHMARKS
from eovsam.data.datasets.installation import install_dataset
from eovsam.data.datasets.sources import DATASET_SOURCES, SPLITS
from eovsam.errors import EovsamError
from eovsam.structures.vocabulary import load_label_table

REPOSITORY_ROOT = Path(__file__).parents[3]
VOC_NAME, INSTANCES_NAME = "VOCtrainval_11-May-2012.tar", "annotations_instance.tar"
STUFF_NAME = "stuffthingmaps_trainval2017.zip"


def encode_image(value, image_format="PNG"):
    pixels = np.full((4, 6, *np.shape(value)), value, np.uint8)
    Image.fromarray(pixels).save(buffer := io.BytesIO(), image_format)
    return buffer.getvalue()


def build_zip(members):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def build_tar(members, mode="w"):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode=mode) as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def build_coco_files():
    segments = [{"id": 7, "category_id": 18}]
    content = {
        "images": [{"id": 1, "file_name": "1.jpg"}],
        "annotations": [{"image_id": 1, "file_name": "1.png", "segments_info": segments}],
        "categories": [
            {"id": int(row["raw_id"]), "name": row["name"], "isthing": int(row["is_thing"])}
            for row in load_label_table("coco_panoptic")
        ],
    }
    files, panoptic, stuff = {}, {"__MACOSX/._annotations": b""}, {}
    for name in ("train2017", "val2017"):
        files[f"{name}.zip"] = build_zip({f"{name}/1.jpg": JPEG})
        panoptic[f"annotations/panoptic_{name}.json"] = json.dumps(content)
        panoptic[f"annotations/panoptic_{name}.zip"] = build_zip(
            {f"panoptic_{name}/1.png": encode_image((7, 0, 0))}
        )
        stuff[f"{name}/1.png"] = encode_image(17)
    return files | {
        "panoptic_annotations_trainval2017.zip": build_zip(panoptic),
        STUFF_NAME: build_zip(stuff),
    }


def build_published_files():
    """Return each file's content by its name, with one image in each split."""
    files = build_coco_files()
    ade, ade_instances, voc, context_images, context_labels = {}, {}, {}, {}, {}
    savemat(mat_file := io.BytesIO(), {"LabelMap": np.full((4, 6), 9, np.uint16)})
    for split, long_name in zip(SPLITS, ("training", "validation"), strict=True):
        ade[f"ADEChallengeData2016/images/{long_name}/a.jpg"] = JPEG
        ade[f"ADEChallengeData2016/annotations/{long_name}/a.png"] = encode_image(8)
        ade_instances[f"annotations_instance/{long_name}/a.png"] = encode_image((1, 1, 0))
        voc[f"VOCdevkit/VOC2012/JPEGImages/{split}.jpg"] = JPEG
        voc[f"VOCdevkit/VOC2012/SegmentationClass/{split}.png"] = encode_image(1)
        voc[f"VOCdevkit/VOC2012/ImageSets/Segmentation/{split}.txt"] = split.encode()
        context_images[f"VOCdevkit/VOC2010/JPEGImages/{split}.jpg"] = JPEG
        context_labels[f"trainval/{split}.mat"] = mat_file.getvalue()
        area = f"{split.title()}/Rural"
        files[f"{split.title()}.zip"] = build_zip(
            {f"{area}/images_png/1.png": RGB_PNG, f"{area}/masks_png/1.png": encode_image(2)}
        )
    images = [
        {"image_id": split, "file_name": f"{split}.jpg", "height": 4, "width": 6, "phase": split}
        for split in SPLITS
    ]
    return files | {
        "ADEChallengeData2016.zip": build_zip(ade),
        INSTANCES_NAME: build_tar(ade_instances),
        VOC_NAME: build_tar(voc),
        "VOCtrainval_03-May-2010.tar": build_tar(context_images),
        "trainval.tar.gz": build_tar(context_labels, "w:gz"),
        "trainval_merged.json": json.dumps({"images": images, "annos_segmentation": []}).encode(),
    }


JPEG, RGB_PNG = encode_image((9, 99, 199), "JPEG"), encode_image((9, 99, 199))
PUBLISHED_FILES = build_published_files()


class FileHandler(BaseHTTPRequestHandler):
    """Redirects /<name> to /files/<name>, which supports byte ranges and If-Range."""

    def do_GET(self):
        state, name = self.server.state, self.path.rpartition("/")[2]
        if not self.path.startswith("/files/"):
            return self.send_content(302, b"", {"Location": f"/files/{name}"})
        if name not in state.files or state.error_statuses:
            return self.send_content(state.error_statuses.pop() if name in state.files else 404)
        content, offset = state.files[name], 0
        etag = f'"{hashlib.sha256(content).hexdigest()}"'
        if state.supports_ranges and self.headers.get("If-Range", etag) == etag:
            offset = int(self.headers.get("Range", "bytes=0-")[6:-1])
        state.requests.append((name, offset))
        if offset >= len(content):
            return self.send_content(416)
        return self.send_content(206 if offset else 200, content[offset:], {"ETag": etag})

    def send_content(self, status, content=b"", headers=None):
        self.send_response(status)
        for key, value in ({"Content-Length": str(len(content))} | (headers or {})).items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(content[: self.server.state.max_response_bytes])

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def http_server():
    with ThreadingHTTPServer(("127.0.0.1", 0), FileHandler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(autouse=True)
def server(http_server, tmp_path, monkeypatch):
    """Replace every address with the loopback server's, and return that server's state."""
    monkeypatch.setenv("DETECTRON2_DATASETS", str(tmp_path))
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(download, "RETRY_DELAYS_SECONDS", (0,))
    for name, source in DATASET_SOURCES.items():
        archives = []
        for archive in source.archives:
            algorithm = archive.checksum.partition(":")[0]
            content = PUBLISHED_FILES.get(archive.name)
            checksum = algorithm and f"{algorithm}:{hashlib.new(algorithm, content).hexdigest()}"
            url = f"http://127.0.0.1:{http_server.server_port}/{archive.name}"
            archives.append(replace(archive, url=url, checksum=checksum))
        image_counts = dict.fromkeys(source.image_counts, 1)
        local_source = replace(source, archives=tuple(archives), image_counts=image_counts)
        monkeypatch.setitem(DATASET_SOURCES, name, local_source)
    http_server.state = SimpleNamespace(
        files=dict(PUBLISHED_FILES),
        requests=[],
        error_statuses=[],
        supports_ranges=True,
        max_response_bytes=None,
    )
    return http_server.state


def list_files(directory):
    paths = (path.relative_to(directory) for path in directory.rglob("*") if path.is_file())
    return sorted(path.as_posix() for path in paths if path.name != ".prepare.lock")


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


def test_readme_commands_run_as_written(tmp_path, monkeypatch, capsys):
    for name in ("ADE_val_1.jpg", "ADE_val_1_seg.png"):
        write_file(tmp_path / "ADE20K_2021_17_01/images/ADE/validation/a" / name, RGB_PNG)
    for directory, suffix, content in (
        ("leftImg8bit", "leftImg8bit", RGB_PNG),
        ("gtFine", "gtFine_labelIds", encode_image(7)),
    ):
        archive = build_zip({f"{directory}/val/ulm/ulm_1_{suffix}.png": content, "README": ""})
        write_file(tmp_path / f"cityscapes/{directory}_trainvaltest.zip", archive)
    text = (REPOSITORY_ROOT / "datasets/README.md").read_text()
    for line in "".join(re.findall(r"^```sh\n(.*?)^```", text, re.M | re.S)).splitlines():
        run, python, script, *arguments = shlex.split(line, comments=True)
        assert (run, python) == ("./run", "python")
        monkeypatch.setattr(sys, "argv", [script, *arguments])
        runpy.run_path(str(REPOSITORY_ROOT / script), run_name="__main__")
    ready_names = set(re.findall(r"(\w+) is ready: 1 images", capsys.readouterr().out))
    assert ready_names >= {
        "coco_2017_train_panoptic",
        "openvocab_coco_2017_test_stuff_sem_seg",
        "openvocab_ade20k_panoptic_val",
        "openvocab_pascal20_sem_seg_val",
        "openvocab_pascal_ctx459_sem_seg_val",
        "openvocab_loveda_sem_seg_train",
        "openvocab_ade20k_full_sem_seg_val",
        "openvocab_cityscapes_sem_seg_val",
    }


def test_download_of_one_split_leaves_only_its_dataset_and_is_not_repeated(server, tmp_path):
    assert install_dataset("coco_panoptic", True, ["val"]) == {"coco_2017_val_panoptic": 1}
    assert list_files(tmp_path / "coco") == [
        "annotations/panoptic_train2017.json",
        "annotations/panoptic_val2017.json",
        "panoptic_train2017/1.png",
        "panoptic_val2017/1.png",
        "val2017/1.jpg",
    ]
    dataset = BENCHMARKS["coco_2017_val_panoptic"]()
    assert dataset.vocabulary.labels[dataset.records[0].load_annotation().classes[0]] == "dog"
    server.requests.clear()
    install_dataset("coco_panoptic", True)
    assert {name for name, _ in server.requests} == {"train2017.zip"}


def test_dropped_connections_and_server_errors_are_retried_from_the_last_byte(server):
    server.max_response_bytes, server.error_statuses = 4000, [503]
    install_dataset("voc", True)
    assert [offset for _, offset in server.requests] == [0, 0, 4000, 8000]


@pytest.mark.parametrize(
    ("change", "expected_offset"),
    [
        ({}, 100),
        ({"supports_ranges": False}, 0),
        ({"files": {INSTANCES_NAME: build_tar({"annotations_instance/new": b"1"})}}, 0),
    ],
    ids=["unchanged", "no ranges", "changed file"],
)
def test_later_run_resumes_only_the_same_file(server, tmp_path, change, expected_offset):
    transfer = download.PartialDownload(DATASET_SOURCES["ade20k"].archives[1].url, tmp_path / "a")
    server.max_response_bytes, server.supports_ranges = 100, False
    with pytest.raises(download.DownloadError):
        transfer.download_file()
    vars(server).update({"max_response_bytes": None, "supports_ranges": True} | change)
    transfer.download_file()
    assert server.requests[-1] == (INSTANCES_NAME, expected_offset)
    transfer.download_file()  # the file is already complete
    assert transfer.path.read_bytes() == server.files[INSTANCES_NAME]


def corrupt_bytes(content, index):
    return content[:index] + bytes([content[index] ^ 1]) + content[index:][1:]


@pytest.mark.parametrize(
    ("dataset", "name", "corrupt", "message"),
    [
        ("voc", VOC_NAME, lambda data: corrupt_bytes(data, 600), "md5 digest"),
        ("coco_stuff", STUFF_NAME, lambda data: corrupt_bytes(data, 60), "CRC"),
        ("pascal_context", "trainval.tar.gz", lambda data: corrupt_bytes(data, -6), "CRC"),
        ("ade20k", INSTANCES_NAME, lambda data: b"<html>Sign in</html>", "not a valid archive"),
        ("ade20k", INSTANCES_NAME, lambda data: build_tar({"a": b""}), "does not contain"),
        ("ade20k", INSTANCES_NAME, lambda data: build_tar({"../a": b""}), "outside"),
    ],
)  # fmt: skip
def test_invalid_download_is_deleted(server, tmp_path, dataset, name, corrupt, message):
    server.files[name] = corrupt(server.files[name])
    with pytest.raises(EovsamError, match=f"{message}.*deleted"):
        install_dataset(dataset, True)
    assert [path for path in list_files(tmp_path) if name in path] == []
    server.files[name] = PUBLISHED_FILES[name]
    assert set(install_dataset(dataset, True).values()) == {1}


def test_unavailable_file_is_reported_first_and_can_be_supplied_by_hand(server, tmp_path):
    archive_path = tmp_path / "coco/val2017.zip"
    content = server.files.pop("val2017.zip")
    with pytest.raises(EovsamError, match=f"HTTP 404.*{re.escape(str(archive_path))}"):
        install_dataset("coco_panoptic", True)
    assert list_files(tmp_path) == []
    archive_path.write_bytes(content)
    assert len(install_dataset("coco_panoptic", True)) == 2
    assert archive_path.exists()


def test_free_space_is_checked_before_the_download(tmp_path, monkeypatch):
    usage = SimpleNamespace(free=2 * len(PUBLISHED_FILES[VOC_NAME]) - 1)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(EovsamError, match=r"needs .* GB free"):
        install_dataset("voc", True)
    assert list_files(tmp_path) == []
    usage.free += 1
    assert len(install_dataset("voc", True)) == 4


def test_verification_finds_missing_and_surplus_files(tmp_path):
    install_dataset("loveda", True)
    area = tmp_path / "LoveDA/Val/Rural"
    (area / "images_png/1.png").unlink()
    with pytest.raises(EovsamError, match=r"1 of 1 images .*1\.png"):
        install_dataset("loveda")
    (area / "masks_png/1.png").copy(area / "masks_png/2.png")
    with pytest.raises(EovsamError, match=r"has 2 labeled images .* published dataset has 1"):
        install_dataset("loveda")


@pytest.mark.parametrize(
    ("name", "should_download", "message"),
    [
        ("voc", False, f"prepare.py voc --download.*{VOC_NAME}"),
        ("cityscapes", True, "Register .* gtFine_trainvaltest.zip in {root}/cityscapes"),
        ("potsdam", True, "5_Labels_all_noBoundary.zip in {root}/potsdam"),
    ],
)
def test_missing_dataset_error_names_files(server, tmp_path, name, should_download, message):
    with pytest.raises(EovsamError, match="(?s)" + message.format(root=re.escape(str(tmp_path)))):
        install_dataset(name, should_download)
    assert server.requests == []


def test_concurrent_run_is_refused(tmp_path):
    with FileLock(tmp_path / ".prepare.lock"), pytest.raises(EovsamError, match="Another process"):
        install_dataset("voc", True)
