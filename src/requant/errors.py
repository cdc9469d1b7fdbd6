"""What requant raises and warns with."""


class Error(Exception):
    """A refusal. The message names the cause and a way out."""


class UnsupportedError(Error):
    """The model holds operators that the target cannot run."""


class DataError(Error):
    """A sample, a weight or a file cannot be used."""


class ToolError(Error):
    """A vendor's tool failed or crashed. The message carries its log."""


class TooLargeError(Error):
    """The program needs more memory than it may use."""


class AccuracyWarning(UserWarning):
    """The integer program is far from the float model, or its data cannot give right results."""
