_BASE_: natural.yaml
OUTPUT_DIR: output/conceptbank/coco_stuff
DATASETS:
  TRAIN: [openvocab_coco_2017_train_stuff_sem_seg]
  TEST: [openvocab_coco_2017_test_stuff_sem_seg]
