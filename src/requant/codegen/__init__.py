"""From a plan to the files and the manifest of a program."""
