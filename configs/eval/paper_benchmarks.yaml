# Tables 1 and 2 of the paper, skipping benchmarks that are not on disk.
_BASE_: ../eovsam_1152.yaml
OUTPUT_DIR: output/paper_benchmarks
MODEL:
  PROTOCOL: release
DATASETS:
  SKIP_MISSING: true
  TEST:
    - openvocab_ade20k_sem_seg_val
    - openvocab_ade20k_full_sem_seg_val
    - openvocab_pascal_ctx59_sem_seg_val
    - openvocab_pascal_ctx459_sem_seg_val
    - openvocab_pascal20_sem_seg_val
    - openvocab_ade20k_panoptic_val
TEST:
  COMPARE_WITH_PAPER: true
