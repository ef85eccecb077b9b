# The paper's model and schedule, from sam3.pt and C-RADIOv4-H. MODEL.NETWORK defaults to this model.
_BASE_: base.yaml
OUTPUT_DIR: output/eovsam_1152
MODEL:
  DROPOUT: 0.1
  POSITION_JITTER: true
INPUT:
  AUGMENTATION: large_scale_jitter
  IMAGE_SIZE: 1152
  MIN_SCALE: 0.5
  MAX_SCALE: 2.0
  COLOR_AUG_SSD: true
DATASETS:
  TRAIN_SYNONYMS: false
SOLVER:
  MAX_ITER: 20000
  BASE_LR: 0.0001
  WARMUP_ITERS: 2500
  LR_SCHEDULER_NAME: WarmupMultiStepLR
  STEPS: [18000, 19000]  # not stated in the paper; Mask2Former decays at 89% and 96% of the run
TEST:
  EVAL_PERIOD: 5000
