_BASE_: natural.yaml
OUTPUT_DIR: output/conceptbank/voc21
DATASETS:
  TRAIN: [openvocab_pascal21_sem_seg_train]
  TEST: [openvocab_pascal21_sem_seg_val]
CALIBRATION:
  BACKGROUND: background
  THRESHOLD: 0.5
