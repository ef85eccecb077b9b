# Step 2 of lite's dense recipe: the dense head. The rest of MODEL.WEIGHTS stays frozen.
_BASE_: base.yaml
OUTPUT_DIR: output/dense_head_lite
MODEL:
  WEIGHTS: output/patch_queries_lite/model_final.safetensors
  PRECISION: int8
  DROPOUT: 0.0
DATASETS:
  TRAIN: []
  TEST: []
DENSE_TRAINING:
  REINITIALIZE: true
  DATASETS:
    - {DIRECTORY: coco_full_size/masks, STEP: 6, REPEAT: 2, EXHAUSTIVE: true}
    - {NAME: coco_2017_train_panoptic, START: 1982, STOP: 2082, REPEAT: 3, EXHAUSTIVE: true}
    - {NAME: coco_2017_train_panoptic, START: 421, STOP: 821, REPEAT: 2, EXHAUSTIVE: true, MOSAIC: true}
    - {NAME: openvocab_ade20k_sem_seg_train, REPEAT: 6, EXHAUSTIVE: true}
    - {DIRECTORY: domains/food, HOLD_OUT_PERIOD: 3, REPEAT: 6, SEMANTIC: true, EXHAUSTIVE: true}
    - {DIRECTORY: domains/facade, HOLD_OUT_PERIOD: 3, REPEAT: 4}
    - {DIRECTORY: novel/clothing, STOP: 105, HOLD_OUT_PERIOD: 3, REPEAT: 3, SEMANTIC: true}
    - {DIRECTORY: novel/person_parts, HOLD_OUT_PERIOD: 3, REPEAT: 2, SEMANTIC: true}
    - {DIRECTORY: lite_samples/ade_parts, REPEAT: 2, SEMANTIC: true}
    - {DIRECTORY: lite_samples/pascal_parts, REPEAT: 6, SEMANTIC: true}
    - {DIRECTORY: lite_samples/faces, STOP: 8, REPEAT: 3, SEMANTIC: true}
    - {DIRECTORY: lite_samples/faces, REPEAT: 6, SEMANTIC: true, MOSAIC: true}
    - {DIRECTORY: lite_samples/caltech_objects, REPEAT: 4, MOSAIC: true, EXHAUSTIVE: true}
    - {DIRECTORY: lite_samples/waterside, STOP: 80, SEMANTIC: true}
INPUT:
  VIEWS_PER_IMAGE: 1  # the whole image
FEATURE_CACHE:
  ENABLED: true
DATALOADER:
  NUM_WORKERS: 0
SOLVER:
  IMS_PER_BATCH: 4
  IMS_PER_PASS: 1
  MAX_ITER: 2000
  OPTIMIZER: MUON
  BASE_LR: 0.004
  WEIGHT_DECAY: 0.1
  WARMUP_ITERS: 30
  LR_SCHEDULER_NAME: WarmupPolyLR
  CLIP_GRADIENTS:
    CLIP_VALUE: 1.0
  CHECKPOINT_PERIOD: 200
