# The base config of ConceptBank's remote-sensing benchmarks.
_BASE_: natural.yaml
CALIBRATION:
  PHRASES: aerial
  MAX_CROPS: 400
  CROP_PADDING: 0.05
  TEMPERATURE: 0.15
  FIT_THRESHOLDS: true
  CONFIDENCE: 0.1
