# Step 1 of lite's dense recipe: the patch queries. The backbone and the decoder stay frozen.
_BASE_: dense_head_lite.yaml
OUTPUT_DIR: output/patch_queries_lite
MODEL:
  WEIGHTS: lite
DENSE_TRAINING:
  MODULE: patch_queries
  # Of the images that train the dense head, half are left out, so that it sees realistic errors.
  DATASETS:
    - {DIRECTORY: coco_full_size/masks, START: 1, STOP: 870, STEP: 3, TEACHER: true}
    - {DIRECTORY: coco_full_size/masks, STEP: 12, TEACHER: true}
    - {NAME: coco_2017_train_panoptic, START: 421, STOP: 1461, MOSAIC: true}
    - {DIRECTORY: domains/food, STEP: 2, HOLD_OUT_PERIOD: 3, REPEAT: 2, SEMANTIC: true}
    - {DIRECTORY: domains/facade, STEP: 2, HOLD_OUT_PERIOD: 3, REPEAT: 2}
    - {DIRECTORY: novel/clothing, STOP: 105, STEP: 2, HOLD_OUT_PERIOD: 3, REPEAT: 2, SEMANTIC: true}
    - {DIRECTORY: novel/person_parts, STEP: 2, HOLD_OUT_PERIOD: 3, SEMANTIC: true}
    - {DIRECTORY: lite_samples/ade_parts, STEP: 2, SEMANTIC: true, TEACHER: true}
    - {DIRECTORY: lite_samples/pascal_parts, STEP: 2, REPEAT: 2, SEMANTIC: true}
    - {DIRECTORY: lite_samples/faces, STOP: 16, REPEAT: 3, SEMANTIC: true, MOSAIC: true}
SOLVER:
  IMS_PER_BATCH: 4
  MAX_ITER: 1900
  BASE_LR: 0.003
  CHECKPOINT_PERIOD: 250
