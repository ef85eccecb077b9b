# A short fine-tuning run on the synthetic shapes that tools/quickstart.py generates.
_BASE_: finetune_lite.yaml
INPUT:
  IMAGE_SIZE: 256
  MAX_SIZE_TEST: 256
  MIN_SCALE: 1.0
  MAX_SCALE: 1.0
  VIEWS_PER_IMAGE: 1
SOLVER:
  MAX_ITER: 60
  WARMUP_ITERS: 10
