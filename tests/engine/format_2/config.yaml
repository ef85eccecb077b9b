CALIBRATION:
  BACKGROUND: ''
  CONFIDENCE: 0.3
  CROP_PADDING: 0.2
  FIT_THRESHOLDS: false
  GATE: 0.3
  LLM:
    CONTEXT: ''
    COUNT: 8
    MODEL: ''
    URL: ''
  MAX_CROPS: 100
  MINING: true
  PHRASES: ''
  PSEUDO_LABELS: false
  SCORING: dice
  TEMPERATURE: 0.05
  THRESHOLD: 0.0
  TOP_J: 0
  TOP_K: 10
  UNLABELLED: auto
  VISUAL: true
CUDNN_BENCHMARK: false
DATALOADER:
  ASPECT_RATIO_GROUPING: true
  FILTER_EMPTY_ANNOTATIONS: true
  NUM_WORKERS: 0
  REPEAT_THRESHOLD: 0.0
  SAMPLER_TRAIN: TrainingSampler
DATASETS:
  ALWAYS_NAMED:
  - bridge
  - cabinet-merged
  - counter
  - curtain
  - fence-merged
  - light
  - platform
  - rug-merged
  - table-merged
  - tent
  - water-other
  CHECK: true
  LEAVE_OUT: lite
  OWN:
    CLASSES: ''
    IGNORE: []
    TEST_IMAGES: shapes/test_images
    TEST_LABELS: shapes/test.json
    TRAIN_IMAGES: shapes/train_images
    TRAIN_LABELS: shapes/train.json
  PRECOMPUTED_PROPOSAL_TOPK_TEST: 1000
  PRECOMPUTED_PROPOSAL_TOPK_TRAIN: 2000
  PROPOSAL_FILES_TEST: []
  PROPOSAL_FILES_TRAIN: []
  SKIP_MISSING: false
  TEST:
  - coco_2017_val_panoptic
  TRAIN:
  - coco_2017_train_panoptic
  TRAIN_SYNONYMS: true
  VOID_OBJECTS:
  - coco_2017_train_panoptic
FEATURE_CACHE:
  DIR: ''
  ENABLED: false
  MAX_GB: 13.0
GLOBAL:
  HACK: 1.0
INPUT:
  AUGMENTATION: reframe
  COLOR_AUG_SSD: false
  CROP:
    ENABLED: false
    SIZE:
    - 0.9
    - 0.9
    TYPE: relative_range
  FORMAT: RGB
  IMAGE_SIZE: 32
  MASK_FORMAT: bitmask
  MAX_SCALE: 1.3
  MAX_SIZE_TEST: 0
  MAX_SIZE_TRAIN: 1333
  MIN_SCALE: 1.0
  MIN_SIZE_TEST: 0
  MIN_SIZE_TRAIN:
  - 800
  MIN_SIZE_TRAIN_SAMPLING: choice
  RANDOM_FLIP: horizontal
  VIEWS_PER_IMAGE: 2
LOSS:
  POINTS: 0
  POOR_MASK_VOID: 0.7
  RUNNERS_UP: 2
  WEIGHTS:
    ATTN_CLS: 1.0
    BBOX: 2.0
    CLS: 2.0
    DICE: 5.0
    GIOU: 1.0
    MASK: 5.0
    VOID: 0.1
MODEL:
  ANCHOR_GENERATOR:
    ANGLES:
    - - -90
      - 0
      - 90
    ASPECT_RATIOS:
    - - 0.5
      - 1.0
      - 2.0
    NAME: DefaultAnchorGenerator
    OFFSET: 0.0
    SIZES:
    - - 32
      - 64
      - 128
      - 256
      - 512
  BACKBONE:
    FREEZE_AT: 2
    NAME: build_resnet_backbone
  COMPILE: false
  DEVICE: cpu
  DROPOUT: 0.0
  FPN:
    FUSE_TYPE: sum
    IN_FEATURES: []
    NORM: ''
    OUT_CHANNELS: 256
  FROZEN:
    DINO: ''
    RADIO: ''
    SAM2: ''
    SAM3: ''
    SIGLIP: ''
  KEYPOINT_ON: false
  LOAD_PROPOSALS: false
  MASK_ON: true
  META_ARCHITECTURE: EOVSAM
  NETWORK:
    AGGREGATION: attention
    BACKBONE: siglip2-dinov2
    CDT: false
    DECODER_LAYERS: 1
    ENCODER_LAYERS: 1
    FEED_FORWARD_WIDTH: 8
    HEADS: 2
    LOCAL_QUERIES: true
    MASK_WIDTH: 8
    MERGE_DUPLICATES: true
    PROMPT_ATTENTION: false
    QUERIES: 9
    SAM3_PARTS: false
    SEEN_WEIGHT: 0.7
    SIZE: 64
    TEMPLATES: photo
    TEXT_ATTENTION: false
    UNSEEN_WEIGHT: 1.0
    WIDTH: 8
  PANOPTIC_FPN:
    COMBINE:
      ENABLED: true
      INSTANCES_CONFIDENCE_THRESH: 0.5
      OVERLAP_THRESH: 0.5
      STUFF_AREA_LIMIT: 4096
    INSTANCE_LOSS_WEIGHT: 1.0
  PIXEL_MEAN:
  - 103.53
  - 116.28
  - 123.675
  PIXEL_STD:
  - 1.0
  - 1.0
  - 1.0
  POSITION_JITTER: false
  PRECISION: fp32
  PROPOSAL_GENERATOR:
    MIN_SIZE: 0
    NAME: RPN
  PROTOCOL: default
  RESNETS:
    DEFORM_MODULATED: false
    DEFORM_NUM_GROUPS: 1
    DEFORM_ON_PER_STAGE:
    - false
    - false
    - false
    - false
    DEPTH: 50
    NORM: FrozenBN
    NUM_GROUPS: 1
    OUT_FEATURES:
    - res4
    RES2_OUT_CHANNELS: 256
    RES5_DILATION: 1
    STEM_OUT_CHANNELS: 64
    STRIDE_IN_1X1: true
    WIDTH_PER_GROUP: 64
  RETINANET:
    BBOX_REG_LOSS_TYPE: smooth_l1
    BBOX_REG_WEIGHTS: &id002
    - 1.0
    - 1.0
    - 1.0
    - 1.0
    FOCAL_LOSS_ALPHA: 0.25
    FOCAL_LOSS_GAMMA: 2.0
    IN_FEATURES:
    - p3
    - p4
    - p5
    - p6
    - p7
    IOU_LABELS:
    - 0
    - -1
    - 1
    IOU_THRESHOLDS:
    - 0.4
    - 0.5
    NMS_THRESH_TEST: 0.5
    NORM: ''
    NUM_CLASSES: 80
    NUM_CONVS: 4
    PRIOR_PROB: 0.01
    SCORE_THRESH_TEST: 0.05
    SMOOTH_L1_LOSS_BETA: 0.1
    TOPK_CANDIDATES_TEST: 1000
  ROI_BOX_CASCADE_HEAD:
    BBOX_REG_WEIGHTS:
    - &id001
      - 10.0
      - 10.0
      - 5.0
      - 5.0
    - - 20.0
      - 20.0
      - 10.0
      - 10.0
    - - 30.0
      - 30.0
      - 15.0
      - 15.0
    IOUS:
    - 0.5
    - 0.6
    - 0.7
  ROI_BOX_HEAD:
    BBOX_REG_LOSS_TYPE: smooth_l1
    BBOX_REG_LOSS_WEIGHT: 1.0
    BBOX_REG_WEIGHTS: *id001
    CLS_AGNOSTIC_BBOX_REG: false
    CONV_DIM: 256
    FC_DIM: 1024
    NAME: ''
    NORM: ''
    NUM_CONV: 0
    NUM_FC: 0
    POOLER_RESOLUTION: 14
    POOLER_SAMPLING_RATIO: 0
    POOLER_TYPE: ROIAlignV2
    SMOOTH_L1_BETA: 0.0
    TRAIN_ON_PRED_BOXES: false
  ROI_HEADS:
    BATCH_SIZE_PER_IMAGE: 512
    IN_FEATURES:
    - res4
    IOU_LABELS:
    - 0
    - 1
    IOU_THRESHOLDS:
    - 0.5
    NAME: Res5ROIHeads
    NMS_THRESH_TEST: 0.5
    NUM_CLASSES: 80
    POSITIVE_FRACTION: 0.25
    PROPOSAL_APPEND_GT: true
    SCORE_THRESH_TEST: 0.05
  ROI_KEYPOINT_HEAD:
    CONV_DIMS:
    - 512
    - 512
    - 512
    - 512
    - 512
    - 512
    - 512
    - 512
    LOSS_WEIGHT: 1.0
    MIN_KEYPOINTS_PER_IMAGE: 1
    NAME: KRCNNConvDeconvUpsampleHead
    NORMALIZE_LOSS_BY_VISIBLE_KEYPOINTS: true
    NUM_KEYPOINTS: 17
    POOLER_RESOLUTION: 14
    POOLER_SAMPLING_RATIO: 0
    POOLER_TYPE: ROIAlignV2
  ROI_MASK_HEAD:
    CLS_AGNOSTIC_MASK: false
    CONV_DIM: 256
    NAME: MaskRCNNConvUpsampleHead
    NORM: ''
    NUM_CONV: 0
    POOLER_RESOLUTION: 14
    POOLER_SAMPLING_RATIO: 0
    POOLER_TYPE: ROIAlignV2
  RPN:
    BATCH_SIZE_PER_IMAGE: 256
    BBOX_REG_LOSS_TYPE: smooth_l1
    BBOX_REG_LOSS_WEIGHT: 1.0
    BBOX_REG_WEIGHTS: *id002
    BOUNDARY_THRESH: -1
    CONV_DIMS:
    - -1
    HEAD_NAME: StandardRPNHead
    IN_FEATURES:
    - res4
    IOU_LABELS:
    - 0
    - -1
    - 1
    IOU_THRESHOLDS:
    - 0.3
    - 0.7
    LOSS_WEIGHT: 1.0
    NMS_THRESH: 0.7
    POSITIVE_FRACTION: 0.5
    POST_NMS_TOPK_TEST: 1000
    POST_NMS_TOPK_TRAIN: 2000
    PRE_NMS_TOPK_TEST: 6000
    PRE_NMS_TOPK_TRAIN: 12000
    SMOOTH_L1_BETA: 0.0
  SEM_SEG_HEAD:
    COMMON_STRIDE: 4
    CONVS_DIM: 128
    IGNORE_VALUE: 255
    IN_FEATURES:
    - p2
    - p3
    - p4
    - p5
    LOSS_WEIGHT: 1.0
    NAME: SemSegFPNHead
    NORM: GN
    NUM_CLASSES: 54
  START_FROM_SAM3: true
  WEIGHTS: ''
OUTPUT_DIR: run
SEED: 3407
SOLVER:
  AMP:
    ENABLED: true
  BASE_LR: 0.001
  BIAS_LR_FACTOR: 1.0
  CHECKPOINT_PERIOD: 2
  CLIP_GRADIENTS:
    CLIP_TYPE: value
    CLIP_VALUE: 0.1
    ENABLED: true
    NORM_TYPE: 2.0
  GAMMA: 0.1
  IMS_PER_BATCH: 2
  IMS_PER_PASS: 8
  LR_SCHEDULER_NAME: WarmupCosineLR
  MAX_ITER: 4
  MAX_SKIPPED_STEPS: 20
  MOMENTUM: 0.9
  NESTEROV: false
  OPTIMIZER: MUON
  POLY_LR_POWER: 0.9
  REFERENCE_WORLD_SIZE: 0
  STEPS: []
  WARMUP_FACTOR: 0.001
  WARMUP_ITERS: 2
  WARMUP_METHOD: linear
  WEIGHT_DECAY: 0.05
  WEIGHT_DECAY_BIAS: null
  WEIGHT_DECAY_NORM: 0.0
TEST:
  AUG:
    ENABLED: false
    FLIP: true
    MAX_SIZE: 4000
    MIN_SIZES:
    - 400
    - 500
    - 600
    - 700
    - 800
    - 900
    - 1000
    - 1100
    - 1200
  COMPARE_WITH_PAPER: false
  DETECTIONS_PER_IMAGE: 100
  ENSEMBLE_WEIGHTS: []
  EVAL_PERIOD: 0
  EXPECTED_RESULTS: []
  KEYPOINT_OKS_SIGMAS: []
  PRECISE_BN:
    ENABLED: false
    NUM_ITER: 200
  SIZES: []
VERSION: 2
VIS_PERIOD: 0
