"""Qualcomm's HTP."""
