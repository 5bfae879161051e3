"""The errors that users see. The server turns each into its HTTP status, and the client turns it back."""


class KvbatonError(Exception):
    """The base of every error that kvbaton raises on purpose."""

    status = 500
    _reason = "internal"


class StartError(KvbatonError):
    """The cluster could not start: the model, the hardware or Ray is not what the config needs."""


class RequestError(KvbatonError, ValueError):
    """The request is wrong, or can never fit. Sending it again will not help."""

    status = 400
    _reason = "invalid"


class ConfigError(RequestError):
    """A config has an unknown key or a bad value."""


class ContextLengthError(RequestError):
    """The prompt is too long, and a shorter one would do. Clients know it as a `RequestError`."""

    _reason = "context_length"


class AuthenticationError(KvbatonError):
    """The key is missing or wrong."""

    status = 401
    _reason = "unauthenticated"


class ForbiddenError(KvbatonError):
    """The caller may not do this: it needs the admin key, or it came from another origin."""

    status = 403
    _reason = "forbidden"


class NotFoundError(KvbatonError):
    """There is no such model, job or route."""

    status = 404
    _reason = "not_found"


class TooLargeError(RequestError):
    """The request's body is over the limit."""

    status = 413
    _reason = "too_large"


class OverloadedError(KvbatonError):
    """The queue is full. The same request may succeed a little later."""

    status = 429
    _reason = "overloaded"


class UnavailableError(KvbatonError):
    """The cluster cannot be reached, or is starting or stopping."""

    status = 503
    _reason = "unavailable"


class DiskFullError(UnavailableError):
    """The disk under `state_dir` is full. The client does not try again, as somebody has to act first."""

    _reason = "disk_full"


def reason_of(error: type[KvbatonError]) -> str:
    """What metrics and the log call a refusal with this error. It is internal."""
    return error._reason


def _reasons_from(error: type[KvbatonError]) -> list[str]:
    return [error._reason, *(reason for kind in error.__subclasses__() for reason in _reasons_from(kind))]


REASONS = tuple(dict.fromkeys(_reasons_from(KvbatonError)))
