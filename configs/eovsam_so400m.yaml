# The paper's model and schedule on C-RADIOv4-SO400M, for GPUs of 12 GB. No trained checkpoint exists.
_BASE_: eovsam_1152.yaml
OUTPUT_DIR: output/eovsam_so400m
MODEL:
  NETWORK:
    BACKBONE: c-radio-v4-so400m
SOLVER:
  IMS_PER_PASS: 2  # half the default's activation memory; the batch size is unchanged
