_BASE_: aerial.yaml
OUTPUT_DIR: output/conceptbank/isaid
DATASETS:
  TRAIN: [openvocab_isaid_sem_seg_train]
  TEST: [openvocab_isaid_sem_seg_val]
CALIBRATION:
  BACKGROUND: background
  THRESHOLD: 0.3
