_BASE_: natural.yaml
OUTPUT_DIR: output/conceptbank/context60
DATASETS:
  TRAIN: [openvocab_pascal_ctx60_sem_seg_train]
  TEST: [openvocab_pascal_ctx60_sem_seg_val]
CALIBRATION:
  BACKGROUND: background
  THRESHOLD: 0.5
