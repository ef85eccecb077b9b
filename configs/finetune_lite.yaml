# Fine-tune lite on a custom dataset. Set its paths under DATASETS.OWN, here or on the command line.
_BASE_: eovsam_lite.yaml
OUTPUT_DIR: output/finetune_lite
MODEL:
  WEIGHTS: lite
  NETWORK:
    # These stay frozen, so the result still finds parts and other names.
    DENSE_HEAD: true
    PATCH_QUERIES: true
  DROPOUT: 0.1
INPUT:
  # Zoomed crops are cheap to train on, and match a larger size at inference.
  MIN_SCALE: 1.4
  MAX_SCALE: 2.6
  MAX_SIZE_TEST: 672
  COLOR_AUG_SSD: true
  VIEWS_PER_IMAGE: 40
DATASETS:
  TRAIN: []
  TEST: []
  ALWAYS_NAMED: []
FEATURE_CACHE:
  ENABLED: true
SOLVER:
  IMS_PER_BATCH: 4
  MAX_ITER: 1100
  WARMUP_ITERS: 20
