"""Internal. Reads ONNX models."""
