"""Arm Ethos-U: TOSA through Vela, its checked command stream, and the formats for firmware."""
