_BASE_: aerial.yaml
OUTPUT_DIR: output/conceptbank/loveda
DATASETS:
  TRAIN: [openvocab_loveda_sem_seg_train]
  TEST: [openvocab_loveda_sem_seg_val]
CALIBRATION:
  BACKGROUND: background
  THRESHOLD: 0.1
  CONFIDENCE: 0.3
