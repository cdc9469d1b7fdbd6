"""Cuts that make a float graph cheaper and change what it computes, and their refit by least squares."""
