# Vanilla SAM 3, with one detector pass per class name. For --eval-only.
_BASE_: base.yaml
OUTPUT_DIR: output/sam3
MODEL:
  WEIGHTS: sam3
