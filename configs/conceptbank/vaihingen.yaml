_BASE_: aerial.yaml
OUTPUT_DIR: output/conceptbank/vaihingen
DATASETS:
  TRAIN: [openvocab_vaihingen_sem_seg_train]
  TEST: [openvocab_vaihingen_sem_seg_val]
CALIBRATION:
  BACKGROUND: clutter
  TOP_K: 50
  MAX_CROPS: 200
