"""Other compilers. Each runs in an environment of its own, so nothing here imports requant."""
