# Table 4: the SAM classifier alone.
_BASE_: ../eovsam_1152.yaml
OUTPUT_DIR: output/no_aggregation
MODEL:
  NETWORK:
    AGGREGATION: none
    CDT: false
LOSS:
  WEIGHTS:
    ATTN_CLS: 0.0
