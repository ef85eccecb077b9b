_BASE_: natural.yaml
OUTPUT_DIR: output/conceptbank/voc20
DATASETS:
  TRAIN: [openvocab_pascal20_sem_seg_train]
  TEST: [openvocab_pascal20_sem_seg_val]
