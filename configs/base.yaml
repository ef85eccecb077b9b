# Settings common to all training configs. docs/configuration.md lists all keys and their defaults.
SEED: 3407
DATASETS:
  TRAIN: [coco_2017_train_panoptic]
  TEST: [coco_2017_val_panoptic]
SOLVER:
  IMS_PER_BATCH: 8
  WARMUP_FACTOR: 0.001
