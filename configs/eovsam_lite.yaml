# A small EOVSAM on frozen SigLIP 2 base, DINOv2-small and SAM 2.1 tiny. It trains on a CPU.
_BASE_: base.yaml
OUTPUT_DIR: output/eovsam_lite
MODEL:
  NETWORK:
    BACKBONE: siglip2-dinov2-sam2
    SIZE: 416  # close to the effective scale of the zoomed training views
    WIDTH: 192
    MASK_WIDTH: 64
    FEED_FORWARD_WIDTH: 512
    HEADS: 6
    ENCODER_LAYERS: 1
    DECODER_LAYERS: 4
    QUERIES: 144
    SAM3_PARTS: false
    PROMPT_ATTENTION: false
    CDT: false
    LOCAL_QUERIES: true
    MERGE_DUPLICATES: true
    TEMPLATES: photo
  DROPOUT: 0.0
LOSS:
  POINTS: 0
  RUNNERS_UP: 2
  POOR_MASK_VOID: 0.7
  WEIGHTS:
    CLS: 2.0
    BBOX: 2.0
    GIOU: 1.0
INPUT:
  AUGMENTATION: reframe
  IMAGE_SIZE: 384
  MIN_SCALE: 1.0
  MAX_SCALE: 1.3
  COLOR_AUG_SSD: false
  VIEWS_PER_IMAGE: 2
DATASETS:
  TRAIN_SYNONYMS: true
  LEAVE_OUT: lite  # the COCO val2017 images that the shipped weights were trained on
  VOID_OBJECTS: [coco_2017_train_panoptic]
  # In the shipped weights' training set, only these stuff classes are labeled in every image.
  ALWAYS_NAMED: [bridge, cabinet-merged, counter, curtain, fence-merged, light, platform, rug-merged,
                 table-merged, tent, water-other]
FEATURE_CACHE:
  MAX_GB: 13.0
DATALOADER:
  NUM_WORKERS: 0
SOLVER:
  IMS_PER_PASS: 8
  MAX_ITER: 6000
  OPTIMIZER: MUON
  BASE_LR: 0.001
  WEIGHT_DECAY: 0.05
  WARMUP_ITERS: 40
  LR_SCHEDULER_NAME: WarmupCosineLR
  CHECKPOINT_PERIOD: 1000
