"""`python -m requant`."""

from requant.cli import main

main(prog_name="requant")
