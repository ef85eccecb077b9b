# Tables 1 to 3: the paper's benchmarks at all four sizes.
_BASE_: paper_benchmarks.yaml
OUTPUT_DIR: output/paper_tables
TEST:
  SIZES: [1152, 768, 576, 512]
