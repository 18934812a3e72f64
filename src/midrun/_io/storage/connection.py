"""Requests to a cloud's store: outlasting an outage, and turning its errors into the operating system's."""

import errno
import logging
import os
import re
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import tenacity
from obstore import exceptions

from midrun._errors import StorageRefusal

T = TypeVar("T")

# For how many seconds obstore itself tries a request again. It does not renew credentials meanwhile, so a longer
# outage is waited out here. An upload in parts would then start over, so it stays with obstore for longer.
_SHORT, _LONG = 10.0, 180.0
# An error's text also has the object's name, so a server's code counts only within its tag.
_TRANSIENT = re.compile(
    r"status code: (50[02-9]|5[1-9]\d|408|429)"
    r"|<Code>(ConditionalRequestConflict|OperationAborted|RequestTimeout|NoSuchUpload|InternalError|SlowDown)<"
    r"|error sending request|(request or response|decoding response) body|invalid list response"
)
_WRONG_REGION = re.compile(
    r"redirect without LOCATION|<Code>(PermanentRedirect|AuthorizationHeaderMalformed|IllegalLocationConstraint)"
)
_UNTRUSTED = "invalid peer certificate"

_first_user = os.getpid()


class Cloud(Protocol):
    def store(self, retry_seconds: float) -> Any:
        """A new one of obstore's."""

    def find_region(self) -> bool:
        """Ask where the bucket is. True if later stores go to another region."""


class Connection:
    """A request that fails for a passing reason is tried again for `timeout` seconds."""

    def __init__(self, cloud: Cloud, timeout: float) -> None:
        self._cloud, self.timeout = cloud, timeout
        self._stores = {False: cloud.store(min(timeout, _SHORT))}

    def request(self, where: str, call: Callable[[Any], T], *, in_parts: bool = False) -> T:
        if os.getpid() != _first_user:
            raise StorageRefusal(
                "obstore would hang in this process, which was forked from one that had used it",
                "Start the process with the spawn method.",
            )

        def tell(state: tenacity.RetryCallState) -> None:
            if state.attempt_number == 1 and state.outcome is not None:
                message = "midrun: a request for %s has failed, and is tried again for up to %g s: %s"
                logging.getLogger("midrun").warning(message, where, self.timeout, _text(state.outcome.exception()))

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(_is_transient),
            stop=tenacity.stop_after_delay(self.timeout),
            wait=tenacity.wait_random_exponential(0.1, min(self.timeout / 10, 5)),
            before_sleep=tell,
            reraise=True,
        )
        try:
            result: T = retrying(self._attempt, call, in_parts)
            return result
        except (exceptions.BaseError, OSError) as error:
            raise _translated(error, where) from error

    def _attempt(self, call: Callable[[Any], T], in_parts: bool) -> T:
        try:
            return call(self._store(in_parts))
        except exceptions.BaseError as error:
            if not _WRONG_REGION.search(str(error)) or not self._cloud.find_region():
                raise
        self._stores = {}
        return call(self._store(in_parts))

    def _store(self, in_parts: bool) -> Any:
        stores = self._stores
        if in_parts not in stores:
            stores[in_parts] = self._cloud.store(min(self.timeout, _LONG if in_parts else _SHORT))
        return stores[in_parts]


def _is_transient(error: BaseException) -> bool:
    if not isinstance(error, exceptions.BaseError | OSError):
        return False
    return bool(_TRANSIENT.search(_text(error))) and not _is_untrusted(error)


def _is_untrusted(error: BaseException) -> bool:
    return _UNTRUSTED in str(error) or "InvalidCertificate(" in str(error)


def _text(error: BaseException | None) -> str:
    return " ".join(str(error).partition("Debug source:")[0].split())


def _translated(error: Exception, where: str) -> OSError:
    text = _text(error)
    if re.search("<Code>(NoSuchBucket|ContainerNotFound)|bucket does not exist", text):
        return StorageRefusal(f"the bucket of {where} does not exist", "Check its name, or create it.")
    if _is_untrusted(error):
        advice = "Name its CA's certificate in AWS_CA_BUNDLE, or for any cloud in REQUESTS_CA_BUNDLE."
        return StorageRefusal(f"the server of {where} has a certificate that is not trusted", advice)
    if _is_transient(error):
        return StorageRefusal(
            text[:500], "Check that the server is up, and that the endpoint is right; or raise timeout=."
        )
    if isinstance(error, FileNotFoundError):
        return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), where)
    if isinstance(error, exceptions.AlreadyExistsError | exceptions.PreconditionError):
        return FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), where)
    if isinstance(error, exceptions.PermissionDeniedError | exceptions.UnauthenticatedError) or "403 Forbidden" in text:
        return StorageRefusal(text[:500], "Check the credentials, and what they may do in the bucket.", errno.EACCES)
    return StorageRefusal(text[:500], "Check that the server is up, and that the endpoint and region are right.")
