"""A regular package, since tosa-tools installs one named `tests` that would otherwise hide this folder."""
