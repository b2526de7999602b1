"""Export to ONNX: `primitives` translates a member's graph, and `export` adds the calibrator."""
