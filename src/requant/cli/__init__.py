"""The `requant` command."""

from requant.cli.commands import main

__all__ = ["main"]
