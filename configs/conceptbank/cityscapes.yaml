_BASE_: natural.yaml
OUTPUT_DIR: output/conceptbank/cityscapes
DATASETS:
  TRAIN: [openvocab_cityscapes_sem_seg_train]
  TEST: [openvocab_cityscapes_sem_seg_val]
