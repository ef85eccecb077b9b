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
  VISUAL: true
DATALOADER:
  NUM_WORKERS: 0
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
  OWN:
    CLASSES: ''
    IGNORE: []
    TEST_IMAGES: shapes/test_images
    TEST_LABELS: shapes/test.json
    TRAIN_IMAGES: shapes/train_images
    TRAIN_LABELS: shapes/train.json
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
INPUT:
  AUGMENTATION: reframe
  COLOR_AUG_SSD: false
  IMAGE_SIZE: 32
  MAX_SCALE: 1.3
  MAX_SIZE_TEST: 0
  MIN_SCALE: 1.0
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
  COMPILE: false
  DEVICE: cpu
  DROPOUT: 0.0
  FROZEN:
    DINO: /home/someone/frozen/models/dino
    RADIO: ''
    SAM2: ''
    SAM3: ''
    SIGLIP: ''
  NETWORK:
    AGGREGATION: attention
    BACKBONE: siglip2-dinov2
    CDT: false
    DECODER_LAYERS: 1
    ENCODER_LAYERS: 1
    FEED_FORWARD_WIDTH: 32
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
    WIDTH: 16
  POSITION_JITTER: false
  PRECISION: fp32
  PROTOCOL: default
  START_FROM_SAM3: true
  WEIGHTS: ''
OUTPUT_DIR: run
SEED: 3407
SOLVER:
  AMP:
    ENABLED: true
  BASE_LR: 0.001
  CHECKPOINT_PERIOD: 2
  CLIP_GRADIENTS:
    CLIP_VALUE: 0.1
    ENABLED: true
  GAMMA: 0.1
  IMS_PER_BATCH: 2
  IMS_PER_PASS: 8
  LR_SCHEDULER_NAME: WarmupCosineLR
  MAX_ITER: 4
  MAX_SKIPPED_STEPS: 20
  OPTIMIZER: MUON
  POLY_LR_POWER: 0.9
  STEPS: []
  WARMUP_FACTOR: 0.001
  WARMUP_ITERS: 2
  WEIGHT_DECAY: 0.05
TEST:
  COMPARE_WITH_PAPER: false
  ENSEMBLE_WEIGHTS: []
  EVAL_PERIOD: 0
  SIZES: []
