"""The package's exceptions. A wrong call raises plain `ValueError` or `TypeError`."""


class UnsupportedError(RuntimeError):
    """The backend that was asked for cannot run the problem."""


class LimitsError(ValueError):
    """A limits file cannot be read, or holds an unknown key or a bad value."""


class CheckpointError(ValueError):
    """A checkpoint is damaged or inconsistent."""


class NotWhileCapturing(UnsupportedError):
    """A route needs first-use work that a graph capture forbids. It can run once the capture is over."""
