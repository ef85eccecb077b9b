# Table 6, in one pass over the images. Evaluation only.
_BASE_: ../eval/paper_benchmarks.yaml
OUTPUT_DIR: output/ensemble_weights
TEST:
  COMPARE_WITH_PAPER: false
  ENSEMBLE_WEIGHTS: [[0, 0], [0, 1], [0.4, 0.8], [0.6, 1], [0.7, 1], [0.8, 1], [1, 1]]
