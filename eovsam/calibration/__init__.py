"""Building concept banks, by ConceptBank calibration or by few-shot learning from examples."""
