"""requant: compile a PyTorch model to an integer program for an edge NPU."""
