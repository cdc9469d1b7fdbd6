"""Norms and activations that arrive in pieces become one operator."""
