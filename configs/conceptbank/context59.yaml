_BASE_: natural.yaml
OUTPUT_DIR: output/conceptbank/context59
DATASETS:
  TRAIN: [openvocab_pascal_ctx59_sem_seg_train]
  TEST: [openvocab_pascal_ctx59_sem_seg_val]
