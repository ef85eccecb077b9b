# The base config of ConceptBank's natural-scene benchmarks, whose settings are CALIBRATION's defaults.
MODEL:
  WEIGHTS: sam3
CALIBRATION:
  PHRASES: natural
