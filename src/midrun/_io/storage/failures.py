"""Making sense of obstore's errors, which tell what happened only in their text.

That text has a message, then "Debug source:" and the chain of Rust errors. Only the chain has the cause of a network
failure, such as a refused connection.
"""

import errno
import os
import re

from obstore import exceptions

from midrun._errors import StorageRefusal

REQUEST_ERRORS = (exceptions.BaseError, OSError)

# An error's text also has the object's name, so a server's code counts only within its tag.
_TRANSIENT = re.compile(
    r"status code: (50[02-9]|5[1-9]\d|408|429)"
    r"|<Code>(ConditionalRequestConflict|OperationAborted|RequestTimeout|NoSuchUpload|InternalError|SlowDown)<"
    r"|error sending request|(request or response|decoding response) body|invalid list response"
)
_WRONG_REGION = re.compile(
    r"redirect without LOCATION|<Code>(PermanentRedirect|AuthorizationHeaderMalformed|IllegalLocationConstraint)"
)
# They describe one round of obstore's retries, and would be mistaken for midrun's limit.
_RETRY_FIGURES = re.compile(
    r" in [\d.]+\w?s(, after \d+ retries, max_retries: \d+, retry_timeout: [\d.]+\w?s)?(?= +- )"
)
_SYSTEM_CAUSE = re.compile(r'(?:message|error): "([^"]+)"')
_ABORT_OF_UPLOAD = re.compile(r"Error performing DELETE (\S+?)\?uploadId=\S*")


def is_transient(error: BaseException) -> bool:
    """Whether the same request may succeed later."""
    return isinstance(error, REQUEST_ERRORS) and bool(_TRANSIENT.search(_message(error))) and not _is_untrusted(error)


def is_timeout(error: BaseException) -> bool:
    return is_transient(error) and bool(re.search(r"\bTimedOut\b|kind: Timeout\b", _debug_source(error)))


def is_wrong_region(error: BaseException) -> bool:
    return isinstance(error, exceptions.BaseError) and bool(_WRONG_REGION.search(str(error)))


def is_failed_abort(error: BaseException) -> bool:
    """When a multipart upload fails, obstore aborts it. If that fails too, obstore raises only the second error."""
    return bool(_ABORT_OF_UPLOAD.search(_message(error)))


def describe(error: BaseException) -> str:
    """What failed and why, on one line."""
    text = _ABORT_OF_UPLOAD.sub(r"Error uploading \1", _RETRY_FIGURES.sub("", _message(error)))[:500]
    if is_timeout(error):
        return f"{text} (the server did not answer in time)"
    cause = _SYSTEM_CAUSE.search(_debug_source(error)) if is_transient(error) else None
    return f"{text} ({cause[1]})" if cause else text


def as_os_error(error: BaseException, url: str) -> OSError:
    """The error that a file system would raise, or one with advice."""
    text = describe(error)
    if re.search("<Code>(NoSuchBucket|ContainerNotFound)|bucket does not exist", _message(error)):
        return StorageRefusal(f"the bucket of {url} does not exist", "Check its name, or create it.")
    if _is_untrusted(error):
        advice = "Name its CA's certificate in AWS_CA_BUNDLE, or for any cloud in REQUESTS_CA_BUNDLE."
        return StorageRefusal(f"the server of {url} has a certificate that is not trusted", advice)
    if is_transient(error):
        return StorageRefusal(text, "Check that the server is up, and that the endpoint is right; or raise timeout=.")
    if isinstance(error, FileNotFoundError):
        return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), url)
    if isinstance(error, exceptions.AlreadyExistsError | exceptions.PreconditionError):
        return FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), url)
    is_denied = isinstance(error, exceptions.PermissionDeniedError | exceptions.UnauthenticatedError)
    if is_denied or "403 Forbidden" in _message(error):
        return StorageRefusal(text, "Check the credentials, and what they may do in the bucket.", errno.EACCES)
    return StorageRefusal(text, "Check that the server is up, and that the endpoint and region are right.")


def _is_untrusted(error: BaseException) -> bool:
    return "invalid peer certificate" in str(error) or "InvalidCertificate(" in str(error)


def _message(error: BaseException) -> str:
    return " ".join(str(error).partition("Debug source:")[0].split())


def _debug_source(error: BaseException) -> str:
    return str(error).partition("Debug source:")[2]
