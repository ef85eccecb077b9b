_BASE_: natural.yaml
OUTPUT_DIR: output/conceptbank/ade20k
DATASETS:
  TRAIN: [openvocab_ade20k_sem_seg_train]
  TEST: [openvocab_ade20k_sem_seg_val]
