"""Q/DQ ONNX, for Qualcomm's HTP and for onnxruntime on a CPU."""
