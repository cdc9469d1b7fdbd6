"""Identities that make a costly piece of a model cheap."""
