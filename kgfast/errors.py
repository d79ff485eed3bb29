import logging

# If logging is not configured, warnings go to standard error.
log = logging.getLogger("kgfast")


class InputError(ValueError):
    """Data, a setting or a saved run that kgfast cannot use. The message says where and why."""


class NoRowsError(InputError):
    """The source has no usable rows."""


class UnreadableFileError(InputError):
    """The file is corrupt or is not text. This error takes precedence over errors in the file's rows."""
