"""A CPU, through onnxruntime."""
