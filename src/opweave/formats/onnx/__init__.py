"""Reads ONNX models. Internal."""
