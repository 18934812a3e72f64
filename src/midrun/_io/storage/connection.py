"""Requests to a bucket, which outlast an outage of up to `timeout` seconds and no longer.

A request that *fails* for a transient reason is retried: by obstore for a few seconds, and after that here.

A request that *stalls* gets half of `timeout` to be answered, and then counts as failed. obstore counts the time spent
sending against that limit, so a slow upload times out just as one to a frozen server does. To tell them apart, a tiny
request follows. If the server answers that, the first is sent again with a limit four times as long.

Where this falls short: a server that answers tiny requests but never a large one looks like a slow line, and is
waited for up to `LONGEST_REQUEST`. And each request has a `timeout` of its own, so a failed save takes about three:
for the upload, for obstore's attempt to abort it, and for the removal of the save's files.
"""

import logging
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Protocol, TypeVar

import tenacity

from midrun._errors import StorageRefusal
from midrun._io.storage import failures
from midrun._io.storage.folder import S3Address

T = TypeVar("T")

LONGEST_REQUEST = 120.0  # seconds, for one request with its whole body, while many share the line
# For how many seconds obstore itself retries a request. It does not renew credentials meanwhile, so a longer outage
# is waited out here. A retry here starts a multipart upload over, so obstore keeps those for longer.
_OBSTORE_RETRY, _OBSTORE_RETRY_MULTIPART = 10.0, 180.0

_log = logging.getLogger("midrun")
_importing_process = os.getpid()


class Cloud(Protocol):
    def store(self, retry_seconds: float, answer_seconds: float | None) -> Any:
        """A new obstore store. A request times out if nothing comes back for `answer_seconds`."""

    def find_region(self) -> bool:
        """Ask where the bucket is. True if later stores go to another region."""

    def s3_address(self) -> S3Address | None: ...


class Connection:
    """Shared by all the folders below one URL, and used from any number of threads."""

    def __init__(self, cloud: Cloud, timeout: float) -> None:
        self.cloud, self.timeout = cloud, timeout
        self._answer_seconds = max(timeout / 2, 1.0)
        self._upload_answer_seconds = self._answer_seconds  # grows if the line turns out to be slow
        self._stores: dict[tuple[bool, float], Any] = {}
        self._store(False, self._answer_seconds)  # so that bad settings fail at once

    def request(self, url: str, call: Callable[[Any], T], *, multipart: bool = False) -> T:
        """Return `call(store)`, retrying as need be. Raises an `OSError`."""
        if os.getpid() != _importing_process:
            raise StorageRefusal(
                "obstore would hang in this process, which was forked from one that had used it",
                "Start the process with the spawn method.",
            )
        first_failure: list[BaseException] = []

        def before_retry(state: tenacity.RetryCallState) -> None:
            if not first_failure and state.outcome is not None and (error := state.outcome.exception()):
                first_failure.append(error)
                message = "midrun: a request for %s has failed, and is tried again for up to %g s: %s"
                _log.warning(message, url, self.timeout, failures.describe(error))

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(failures.is_transient),
            stop=tenacity.stop_after_delay(self.timeout),
            wait=tenacity.wait_random_exponential(0.1, min(self.timeout / 10, 5)),
            before_sleep=before_retry,
            reraise=True,
        )
        try:
            result: T = retrying(self._attempt, url, call, multipart)
            return result
        except failures.REQUEST_ERRORS as last:
            # An outage is best described by how it began.
            cause = first_failure[0] if first_failure and failures.is_transient(last) else last
            raise failures.as_os_error(cause, url) from cause
        finally:
            first_failure.clear()  # its traceback refers to this frame, and so to the data

    def stall_log(self, url: str) -> "StallLog":
        return StallLog(url, min(self._upload_answer_seconds, LONGEST_REQUEST))

    def _attempt(self, url: str, call: Callable[[Any], T], multipart: bool) -> T:
        """Make the request, and repeat it with more time for as long as it seems to be merely slow."""
        seconds = self._upload_answer_seconds if multipart else self._answer_seconds
        while True:
            try:
                return self._in_right_region(call, multipart, seconds)
            except failures.REQUEST_ERRORS as error:
                # The abort of an upload is itself a tiny request, so there is no need to send another.
                if seconds >= LONGEST_REQUEST or not failures.is_timeout(error) or failures.is_failed_abort(error):
                    raise
                if not multipart:  # which has a `StallLog`
                    _log.warning("midrun: a request for %s has had no answer for %g s.", url, seconds)
                if not self._server_answers():
                    raise
            seconds *= 4
            if multipart:
                self._upload_answer_seconds = max(self._upload_answer_seconds, seconds)

    def _server_answers(self) -> bool:
        try:
            self._store(False, self._answer_seconds).head("midrun-ping")
        except failures.REQUEST_ERRORS as error:
            return not failures.is_transient(error)  # "not found" and "forbidden" are answers
        return True

    def _in_right_region(self, call: Callable[[Any], T], multipart: bool, answer_seconds: float) -> T:
        try:
            return call(self._store(multipart, answer_seconds))
        except failures.REQUEST_ERRORS as error:
            if not failures.is_wrong_region(error) or not self.cloud.find_region():
                raise
        self._stores = {}
        return call(self._store(multipart, answer_seconds))

    def _store(self, multipart: bool, answer_seconds: float) -> Any:
        """obstore fixes its limits when a store is made, so there is one for each set of limits."""
        stores, key = self._stores, (multipart, answer_seconds)
        if key not in stores:
            retry_seconds = min(self.timeout, _OBSTORE_RETRY_MULTIPART if multipart else _OBSTORE_RETRY)
            stores[key] = self.cloud.store(retry_seconds, answer_seconds if answer_seconds < LONGEST_REQUEST else None)
        return stores[key]


class StallLog:
    """A context that logs once if an upload makes no progress for `seconds`. obstore is silent while it retries."""

    def __init__(self, url: str, seconds: float) -> None:
        self._url, self._seconds, self._done = url, seconds, threading.Event()
        self.note_progress()

    def note_progress(self) -> None:
        self._deadline = time.monotonic() + self._seconds

    def __enter__(self) -> None:
        with suppress(RuntimeError):  # some Python versions start no thread during exit
            threading.Thread(target=self._watch, name="midrun-stall-log", daemon=True).start()

    def __exit__(self, *_: object) -> None:
        self._done.set()

    def _watch(self) -> None:
        while (remaining := self._deadline - time.monotonic()) > 0:
            if self._done.wait(remaining):
                return
        _log.warning("midrun: the upload of %s has had no answer for %g s.", self._url, self._seconds)
