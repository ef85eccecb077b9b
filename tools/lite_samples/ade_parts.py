"""Object crops from ADE20K-Part-234, from the few-shot part repository of standing-on-giants."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from tools.lite_samples.samples import (
    Repository,
    Sample,
    list_files,
    read_image,
    select_diverse,
    shuffle_items,
)

# Each row: object id, object name, then part ids and names, numbered as in OV-PARTS.
LABEL_TABLE = """
0 airplane|200 fuselage|201 landing gear|202 propeller|203 tail|204 engine|205 wing
1 armchair|77 armrest|78 backrest|79 back cushion|80 leg|81 seat|83 seat cushion
2 bed|66 footboard|67 headboard|68 leg|69 side rail
3 bench|222 armrest|223 backrest|224 leg|225 seat
4 bookcase|172 door|173 drawer
5 bus|135 bumper|136 door|137 headlight|138 license plate|140 mirror|141 wheel|142 window
6 cabinet|18 door|19 drawer|21 shelf
7 car|125 bumper|126 door|127 headlight|129 license plate|131 mirror|132 wheel|133 window
8 chair|45 armrest|46 backrest|48 leg|49 seat|50 seat cushion|52 crossbar
9 chandelier|58 arm|59 light bulb|61 chain|62 cord|65 lampshade
10 chest of drawers|54 door|55 drawer|57 leg
11 clock|13 clock face|14 frame
12 coffee table|98 leg|99 tabletop
13 computer|109 computer case|110 keyboard|111 monitor|112 mouse
14 stove|148 burner|149 control panel|151 drawer|152 oven|153 cooktop
15 desk|114 door|115 drawer|116 leg|117 shelf|118 tabletop
16 dishwasher|169 control panel|170 handle
18 fan|95 blade
19 glass|182 base|184 rim|185 stem
20 kitchen island|164 door|165 drawer|168 countertop
21 lamp|30 arm|31 base|33 stem|34 cord|37 lampshade
23 microwave|154 control panel|155 door
24 motorcycle|214 license plate|215 mirror|216 seat|217 wheel
25 ottoman|85 leg|86 seat
26 oven|144 control panel|145 door|146 drawer
27 person|0 arm|2 foot|4 hand|5 head|6 leg|7 neck
28 pool table|186 playing surface|187 leg|188 pocket
29 refrigerator|161 door
30 sconce|39 arm|40 backplate|43 lampshade
32 sink|25 basin|26 faucet|27 pedestal
33 sofa|102 armrest|104 back cushion|105 leg|107 seat cushion|108 sofa skirt
34 stool|100 leg|101 seat
35 swivel chair|91 backrest|92 base|93 seat|94 wheel
36 table|71 drawer|72 leg|73 shelf|74 tabletop
37 television|178 frame|180 screen
38 toilet|15 toilet bowl|16 toilet tank|17 lid
40 truck|206 bumper|207 door|208 headlight|209 license plate|211 mirror|212 wheel|213 window
41 van|189 bumper|190 door|191 headlight|192 license plate|195 taillight|196 wheel|197 window
42 wardrobe|119 door|120 drawer
43 washing machine|218 control panel|219 door
"""
ROWS = [
    [tuple(cell.split(" ", 1)) for cell in line.split("|")]
    for line in LABEL_TABLE.strip().splitlines()
]
OBJECT_NAMES = {row[0][0]: row[0][1] for row in ROWS}
PART_NAMES = {cell[0]: cell[1] for row in ROWS for cell in row[1:]}
# The source labels only the object, so negatives are names that belong to other kinds of scene.
STREET_NAMES = ["bumper", "headlight", "license plate", "taillight", "motorcycle", "bus", "truck"]
AIRCRAFT_NAMES = ["fuselage", "landing gear", "propeller", "wing"]
KITCHEN_NAMES = ["burner", "cooktop", "dishwasher", "toilet tank", "toilet bowl"]
BEDROOM_NAMES = ["headboard", "footboard", "sofa skirt", "back cushion", "pool table"]
VEHICLES = {"airplane", "bus", "car", "motorcycle", "truck", "van"}
APPLIANCES = {"dishwasher", "microwave", "oven", "refrigerator", "sink", "stove", "toilet"}
# Crops with a faulty mask or a prominent unlabelled instance, as a model judged from thumbnails.
EXCLUDED_STEMS = set(Path(__file__).with_name("ade_parts_excluded.txt").read_text().split())


def list_negatives(object_name: str) -> list[str]:
    """Return names that a crop around `object_name` is very unlikely to contain."""
    if object_name in VEHICLES:
        others = [] if object_name == "airplane" else AIRCRAFT_NAMES
        return [*KITCHEN_NAMES, *BEDROOM_NAMES, "drawer", "keyboard", "lampshade", *others]
    if object_name in {"bench", "clock", "person"}:
        return [*AIRCRAFT_NAMES, "toilet tank", "burner", "footboard"]
    others = BEDROOM_NAMES if object_name in APPLIANCES else ["toilet tank", "toilet bowl"]
    return [*STREET_NAMES, *AIRCRAFT_NAMES, *others]


def compute_crop(mask: np.ndarray, margin: float = 0.2) -> tuple[slice, slice]:
    """Return the bounding box of `mask`, padded by `margin` times its mean side length."""
    rows, columns = (np.flatnonzero(mask.any(axis)).tolist() for axis in (1, 0))
    padding = round(margin * (rows[-1] - rows[0] + columns[-1] - columns[0]) / 2)
    return (
        slice(max(rows[0] - padding, 0), rows[-1] + padding + 1),
        slice(max(columns[0] - padding, 0), columns[-1] + padding + 1),
    )


def convert_ade_parts(repository: Repository, image_count: int = 280) -> Iterator[Sample]:
    """Yield up to `image_count` crops of one object each, with one mask per part class."""
    directories: dict[str, dict[str, str]] = defaultdict(dict)
    for path in list_files(repository, "data"):
        match = re.fullmatch(r"(.*/(ADE_(?:train|frame)_\d+_(\d+))_(\d+))/image\.jpg", path)
        if match and match[3] in OBJECT_NAMES and match[4] in PART_NAMES:
            directories[match[2]][PART_NAMES[match[4]]] = match[1]
    crops, names_by_stem = {}, {}
    for stem, parts in directories.items():
        mask = np.asarray(read_image(repository, f"{min(parts.values())}/object_mask.png")) > 0
        if mask.sum() >= 7000:
            crops[stem] = compute_crop(mask)
            names_by_stem[stem] = {OBJECT_NAMES[stem.rsplit("_", 1)[1]], *parts}
    for stem in select_diverse(names_by_stem, image_count):
        if stem in EXCLUDED_STEMS:
            continue
        rows, columns = crop = crops[stem]
        object_name = OBJECT_NAMES[stem.rsplit("_", 1)[1]]
        directory = min(directories[stem].values())
        paths = {name: f"{path}/part_mask.png" for name, path in directories[stem].items()}
        paths[object_name] = f"{directory}/object_mask.png"
        masks = [
            (name, np.asarray(read_image(repository, path))[crop] > 0)
            for name, path in paths.items()
        ]
        height, width = masks[0][1].shape
        box = (columns.start, rows.start, columns.start + width, rows.start + height)
        image = read_image(repository, f"{directory}/image.jpg").crop(box)
        yield Sample(stem, image, masks, shuffle_items(list_negatives(object_name), stem))
