"""Downloads that are retried, resumed and verified."""

import contextlib
import functools
import threading
import time
import zipfile
from collections.abc import Callable, Container, Mapping
from http import HTTPStatus
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING

from uqbench.io.unzip import open_member
from uqbench.util import progress
from uqbench.util.errors import UqbenchError

if TYPE_CHECKING:
    import requests

TCIA_URL = "https://nbia.cancerimagingarchive.net/nbia-api/services/v4"
MAX_FAILURES = 5
MAX_THROTTLED_RESPONSES = 20
"""The attempts without progress that end a download: those that failed, and those that the server asked to repeat."""
MAX_BACKOFF_SECONDS = 60.0
MAX_RETRY_AFTER_SECONDS = 3600.0
MAX_UNPACKED_BYTES = 1 << 38
INITIAL_BACKOFF_SECONDS = 1.0
MAX_BYTES = 16 << 30
_CONNECT_TIMEOUT_SECONDS = 15
_READ_TIMEOUT_SECONDS = 120


class Refused(UqbenchError):
    """The server does not provide the requested file, and a retry would not succeed."""


class _ThrottledError(ConnectionError):
    """The server asks for fewer requests. `retry_after` is the delay that it names in seconds, or 0."""

    def __init__(self, message: str, retry_after: float) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class Fetcher:
    """A thread-safe HTTP client that retries failed requests.

    refusals: the 5xx status codes with which this server reports a missing file. They raise `Refused` without a retry.
    """

    def __init__(self, refusals: Container[int] = ()) -> None:
        self._local = threading.local()
        self._refusal_statuses = refusals
        self._resume_time = 0.0
        """The `time.monotonic()` before which no thread sends a request, since a rate limit counts them all."""

    def read(self, url: str, params: Mapping[str, str] | None = None, *, first: int | None = None) -> bytes:
        """Return the small response from `url`, or only its `first` bytes. `params` is the query."""
        byte_range = None if first is None else f"0-{first - 1}"

        def read_body() -> bytes:
            with self._send_request(url, params, byte_range) as response:
                return response.content

        return self._retry(url, read_body)

    def save(
        self, url: str, target: Path, verify: Callable[[Path], object], params: Mapping[str, str] | None = None
    ) -> None:
        """Download `url` to `target`, unless that exists. `target` is created only if `verify(path)` does not raise.

        params: the query.
        """
        if not target.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            self._retry(
                url,
                functools.partial(self._download, url, target, verify, params),
                lambda: _get_partial_byte_count(target),
            )

    def save_zip(
        self,
        url: str,
        target: Path,
        params: Mapping[str, str] | None = None,
        *,
        most_unpacked: int = MAX_UNPACKED_BYTES,
    ) -> None:
        """Download a zip from `url` to `target` with the query `params`, as `save` does.

        Verify its checksums, and that it unpacks to `most_unpacked` bytes or less.
        """
        self.save(url, target, functools.partial(_check_zip, most_unpacked), params)

    def _download(
        self, url: str, target: Path, verify: Callable[[Path], object], params: Mapping[str, str] | None
    ) -> None:
        partial_path = _get_partial_path(target)
        offset = _get_partial_byte_count(target)
        with self._send_request(url, params, f"{offset}-" if offset else None) as response:
            if response.status_code != HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                with partial_path.open("ab" if response.status_code == HTTPStatus.PARTIAL_CONTENT else "wb") as file:
                    for chunk in response.iter_content(1 << 14):
                        file.write(chunk)
                        if file.tell() > MAX_BYTES:
                            raise Refused(f"{url} is larger than the limit of {MAX_BYTES >> 30} GiB.")
        try:
            if not partial_path.stat().st_size:
                raise Refused(f"{response.url} answered with an empty file.")
            verify(partial_path)
        except Exception as error:
            partial_path.unlink()
            if isinstance(error, Refused):
                raise
            raise ConnectionError(f"the downloaded file failed verification ({error})") from error
        partial_path.replace(target)

    def _send_request(self, url: str, params: Mapping[str, str] | None, byte_range: str | None) -> "requests.Response":
        """Send one GET request. Raise ConnectionError for a transient error status, and `Refused` for any other."""
        import requests

        if not hasattr(self._local, "session"):
            self._local.session = requests.Session()
            self._local.session.headers["User-Agent"] = f"uqbench/{metadata.version('uqbench')}"
        headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={byte_range}"} if byte_range else {})
        response: requests.Response = self._local.session.get(
            url, params=params, headers=headers, stream=True, timeout=(_CONNECT_TIMEOUT_SECONDS, _READ_TIMEOUT_SECONDS)
        )
        status = response.status_code
        if status < HTTPStatus.BAD_REQUEST or status == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            return response
        response.close()
        message = f"{response.url} answered {status}."
        retry_after = _parse_retry_after(response.headers.get("Retry-After", ""))
        if status == HTTPStatus.TOO_MANY_REQUESTS or retry_after:
            raise _ThrottledError(message, retry_after)
        is_transient = status >= HTTPStatus.INTERNAL_SERVER_ERROR or status == HTTPStatus.REQUEST_TIMEOUT
        if is_transient and status not in self._refusal_statuses:
            raise ConnectionError(message)
        raise Refused(message)

    def _retry[T](self, url: str, attempt: Callable[[], T], measure_progress: Callable[[], int] = lambda: 0) -> T:
        """Return `attempt()`, repeated with exponential backoff. A new maximum of `measure_progress()` resets it."""
        import requests

        failure_count = 0
        throttled_count = 0
        max_progress = measure_progress()
        while True:
            while (remaining_seconds := self._resume_time - time.monotonic()) > 0:
                time.sleep(remaining_seconds)
            try:
                return attempt()
            except (requests.RequestException, ConnectionError) as error:
                cause = error
            if (current_progress := measure_progress()) > max_progress:
                max_progress = current_progress
                failure_count = 0
                throttled_count = 0
            if isinstance(cause, _ThrottledError):
                throttled_count += 1
            else:
                failure_count += 1
            if failure_count == MAX_FAILURES or throttled_count == MAX_THROTTLED_RESPONSES:
                raise UqbenchError(
                    f"Could not download {url} in {failure_count + throttled_count} tries: {cause} "
                    "Run the command again to resume."
                )
            if isinstance(cause, _ThrottledError):
                self._postpone_requests(cause, max(cause.retry_after, _compute_backoff(throttled_count)))
            else:
                time.sleep(_compute_backoff(failure_count))

    def _postpone_requests(self, cause: _ThrottledError, seconds: float) -> None:
        if seconds > MAX_RETRY_AFTER_SECONDS:
            raise UqbenchError(
                f"{cause} It asks for a delay of {seconds / 60:.0f} minutes. Run the command again then to resume."
            )
        now = time.monotonic()
        if self._resume_time <= now:
            progress.say(f"{cause} Waiting {seconds:.0f} s for its rate limit.")
        self._resume_time = max(self._resume_time, now + seconds)


def _compute_backoff(attempt_count: int) -> float:
    return float(min(INITIAL_BACKOFF_SECONDS * 2 ** (attempt_count - 1), MAX_BACKOFF_SECONDS))


def _parse_retry_after(header: str) -> float:
    """Return the seconds that a Retry-After `header` asks for, as a number or a date; or 0 if it is invalid."""
    import urllib3

    with contextlib.suppress(urllib3.exceptions.InvalidHeader):
        return urllib3.Retry().parse_retry_after(header)
    return 0.0


def _get_partial_path(target: Path) -> Path:
    return target.with_name(f".{target.name}.part")


def _get_partial_byte_count(target: Path) -> int:
    """Return how many bytes of `target` an unfinished download has stored."""
    path = _get_partial_path(target)
    return path.stat().st_size if path.exists() else 0


def _check_zip(max_unpacked_bytes: int, path: Path) -> None:
    """Raise an exception unless every member of the archive at `path` decompresses and matches its checksum."""
    with zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > max_unpacked_bytes:
            raise Refused(f"The archive unpacks to more than the limit of {max_unpacked_bytes >> 30} GiB.")
        for name in archive.namelist():
            with open_member(archive, name) as member:
                while member.read(1 << 20):
                    pass
