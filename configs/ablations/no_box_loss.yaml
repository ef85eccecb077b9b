# Table 4: no box terms in the loss or in the matching cost.
_BASE_: ../eovsam_1152.yaml
OUTPUT_DIR: output/no_box_loss
LOSS:
  WEIGHTS:
    BBOX: 0.0
    GIOU: 0.0
