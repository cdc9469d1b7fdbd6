"""The saved folder: its manifest, its files, and how to run the program that they describe."""
