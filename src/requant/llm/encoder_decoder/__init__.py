"""Whisper, T5, BART and their like: an encoder and a decoder step, as two entries of one program."""
