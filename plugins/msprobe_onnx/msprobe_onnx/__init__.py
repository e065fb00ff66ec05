"""The ONNX Runtime backend of msprobe."""
