# Calibrate on a custom dataset. Set its paths under DATASETS.OWN.
OUTPUT_DIR: output/calibrate
MODEL:
  WEIGHTS: lite
