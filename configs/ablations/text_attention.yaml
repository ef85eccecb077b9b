# Table 4: encoder and decoder keep SAM 3's cross-attention to the text.
_BASE_: ../eovsam_1152.yaml
OUTPUT_DIR: output/text_attention
MODEL:
  NETWORK:
    TEXT_ATTENTION: true
