"""The trained ensemble: prediction, its file, the sparse engine and ONNX."""
