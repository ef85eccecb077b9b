_BASE_: natural.yaml
OUTPUT_DIR: output/conceptbank/coco_object
DATASETS:
  TRAIN: [openvocab_coco_object_sem_seg_train]
  TEST: [openvocab_coco_object_sem_seg_val]
CALIBRATION:
  BACKGROUND: background
  THRESHOLD: 0.5
