# lite's two classifiers, separately and as ensembles, in one pass over the images. Evaluation only.
_BASE_: ../eovsam_lite.yaml
OUTPUT_DIR: output/lite_ensemble_weights
MODEL:
  WEIGHTS: lite
DATASETS:
  TEST: [coco_2017_val_panoptic, openvocab_pascal20_sem_seg_val, openvocab_ade20k_sem_seg_val]
TEST:
  ENSEMBLE_WEIGHTS: [[0, 0], [0.4, 0.8], [0.7, 1], [1, 1]]
