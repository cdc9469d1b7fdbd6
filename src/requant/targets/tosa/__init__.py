"""TOSA 1.0, and Arm Ethos-U through Vela."""
