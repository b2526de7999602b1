"""The trained ensemble: its file, its engines and ONNX."""
