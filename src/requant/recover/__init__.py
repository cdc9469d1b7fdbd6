"""Passes that win back the accuracy that quantization costs."""
