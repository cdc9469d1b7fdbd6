"""Masks, infinities and logic, kept out of the ranges of real numbers."""
