_BASE_: aerial.yaml
OUTPUT_DIR: output/conceptbank/potsdam
DATASETS:
  TRAIN: [openvocab_potsdam_sem_seg_train]
  TEST: [openvocab_potsdam_sem_seg_val]
CALIBRATION:
  BACKGROUND: clutter
  TOP_K: 50
