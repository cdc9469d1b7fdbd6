"""Operators that several formats have, written once on `Value`s."""
