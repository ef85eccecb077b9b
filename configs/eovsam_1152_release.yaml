# The schedule and the behavior of the official EOVSAM code.
_BASE_: eovsam_1152.yaml
OUTPUT_DIR: output/eovsam_1152_release
MODEL:
  PROTOCOL: release
  NETWORK:
    SEEN_WEIGHT: 0.8
SOLVER:
  MAX_ITER: 45000
  LR_SCHEDULER_NAME: WarmupPolyLR
