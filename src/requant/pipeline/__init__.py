"""The passes in order: from a captured graph and samples to built files."""
