# Table 5: mask pooling of F_siglip replaces Attentional Aggregation.
_BASE_: ../eovsam_1152.yaml
OUTPUT_DIR: output/mask_pooling
MODEL:
  NETWORK:
    AGGREGATION: mask
    CDT: false
