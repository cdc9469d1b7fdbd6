"""Data files as users have them, read into the tensors that a model takes."""
