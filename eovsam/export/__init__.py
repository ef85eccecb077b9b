"""Writers for results, labeled datasets, video and ONNX models."""
