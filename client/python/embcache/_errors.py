"""One exception for each status of the C library."""

import builtins


class Error(Exception):
    """Every failure of embcache. ``code`` is the name of its status, as embctl prints it."""

    code = "error"


class InvalidError(Error, ValueError):
    """An argument breaks a rule, which the message states."""

    code = "invalid"


class NotFoundError(Error, LookupError):
    """There is no such model, table, snapshot, ticket or file."""

    code = "not_found"


class ConflictError(Error):
    """The name is in use, or the table was declared differently."""

    code = "conflict"


class NotFiniteError(Error, ArithmeticError):
    """A value is NaN or infinite, or so large that the state could overflow."""

    code = "not_finite"


class CacheTooSmallError(Error):
    """The message has the cache.size that the request needs."""

    code = "cache_too_small"


class LimitError(Error):
    """A stated limit is reached, such as server.request_memory."""

    code = "limit"


class NoMemoryError(Error):
    """The daemon or this process is out of memory."""

    code = "no_memory"


class StorageError(Error):
    """A disk is full or failing."""

    code = "io"


class CorruptError(Error):
    """A file is damaged or missing."""

    code = "corrupt"


class VersionError(Error):
    """A daemon, store or file is of a version that this release cannot use."""

    code = "version"


class DeniedError(Error):
    """The socket, the model or a file belongs to another user."""

    code = "denied"


class StaleError(Error):
    """The model was restored or dropped: connect again."""

    code = "stale"


class DisconnectedError(Error):
    """There is no daemon, or the connection is dead."""

    code = "disconnected"


class TimeoutError(Error, builtins.TimeoutError):
    """The daemon gave no sign of progress. The connection is dead."""

    code = "timeout"


class InterruptedError(Error):
    """Another thread's call was interrupted. The connection is dead."""

    code = "interrupted"


class ProtocolError(Error):
    """A frame is malformed."""

    code = "protocol"


class DeviceError(Error):
    """The GPU or its driver is absent or failed."""

    code = "device"


BY_CODE = {kind.code: kind for kind in Error.__subclasses__()}
