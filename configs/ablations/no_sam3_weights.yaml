# Table 4: the encoder and decoders are randomly initialized. The frozen modules are still SAM 3's.
_BASE_: ../eovsam_1152.yaml
OUTPUT_DIR: output/no_sam3_weights
MODEL:
  START_FROM_SAM3: false
