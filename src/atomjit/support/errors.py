"""The errors a user can cause. Each message names the cause and the remedy."""


class AtomjitError(Exception):
    """Printed by the command line without a traceback."""


class StructureError(AtomjitError, ValueError):
    """A structure, or the file that should hold one, cannot be used."""


class TooLargeError(StructureError):
    """A structure is past a limit, or would not fit in memory."""


class ModelError(AtomjitError, ValueError):
    """A model cannot be found, read or run as asked."""


class ConversionError(ModelError):
    """A PyTorch module cannot be converted, or its conversion differs from it."""


class WorkflowError(AtomjitError, ValueError):
    """A run cannot start or go on as asked."""


class MissingExtraError(AtomjitError, ImportError):
    """An optional dependency is not installed."""
