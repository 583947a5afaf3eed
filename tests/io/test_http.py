import contextlib
import email.utils
import random
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from support import serve_on_loopback

from uqbench import UqbenchError
from uqbench.data import Fetcher, Refused
from uqbench.io import http

BODY = bytes(range(256)) * 1000


def verify_body(path):
    assert path.read_bytes() == BODY


@pytest.mark.parametrize("supports_ranges", [True, False])
def test_download_retries_verifies_and_resumes(tmp_path, supports_ranges):
    with serve_on_loopback(lambda path, query: BODY) as server:
        server.faults = ["busy", "garbage", "cut"]
        server.supports_ranges = supports_ranges
        Fetcher().save(server.url, tmp_path / "file", verify_body)
    assert (tmp_path / "file").read_bytes() == BODY
    assert [byte_range is not None for _, _, byte_range in server.requests] == [False, False, False, True]


def test_reuses_complete_partial_file(tmp_path):
    (tmp_path / ".file.part").write_bytes(BODY)
    with serve_on_loopback(lambda path, query: BODY) as server:
        Fetcher().save(server.url, tmp_path / "file", verify_body)
    assert (len(server.requests), (tmp_path / "file").read_bytes()) == (1, BODY)


@pytest.mark.parametrize(
    ("response", "error", "request_count"), [(404, Refused, 1), (500, UqbenchError, 5), (b"x", UqbenchError, 5)]
)
def test_failed_download_leaves_no_file(tmp_path, response, error, request_count):
    with serve_on_loopback(lambda path, query: response) as server, pytest.raises(error, match=r"127\.0\.0\.1"):
        Fetcher().save(server.url, tmp_path / "file", verify_body)
    assert (len(server.requests), list(tmp_path.iterdir())) == (request_count, [])


@pytest.fixture
def clock(monkeypatch):
    """Replace the downloader's time with one that passes only while it sleeps."""
    clock = SimpleNamespace(seconds=0.0)
    clock.monotonic = lambda: clock.seconds
    clock.sleep = lambda seconds: setattr(clock, "seconds", clock.seconds + seconds)
    monkeypatch.setattr(http, "time", clock)
    monkeypatch.setattr(http, "INITIAL_BACKOFF_SECONDS", 1.0)
    return clock


@contextlib.contextmanager
def serve_with_rate_limit(is_limited, status, retry_after):
    """Serve BODY, or `status` with that Retry-After header while `is_limited()`."""
    with serve_on_loopback(lambda path, query: status if is_limited() else BODY) as server:

        class Handler(server.RequestHandlerClass):
            def send_response(self, code, message=None):
                super().send_response(code, message)
                if code == status and retry_after is not None:
                    self.send_header("Retry-After", retry_after)

        server.RequestHandlerClass = Handler
        yield server


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize("as_date", [False, True])
def test_retry_after_is_honoured(tmp_path, clock, status, as_date):
    header = email.utils.formatdate(time.time() + 300, usegmt=True) if as_date else "300"
    with serve_with_rate_limit(lambda: clock.seconds < 280, status, header) as server:
        Fetcher().save(server.url, tmp_path / "file", verify_body)
    assert len(server.requests) == 2
    assert clock.seconds == pytest.approx(300, abs=20 if as_date else 0)


@pytest.mark.parametrize("header", [None, "0", "soon", "10"])
def test_retries_through_one_minute_rate_limit(clock, header):
    with serve_with_rate_limit(lambda: clock.seconds < 60, 429, header) as server:
        assert Fetcher().read(server.url) == BODY
    assert len(server.requests) <= 7


@pytest.mark.parametrize(("header", "message", "request_count"), [("1", "20 tries.*429", 20), ("7200", "120 min", 1)])
def test_raises_on_endless_or_long_rate_limit(clock, header, message, request_count):
    with serve_with_rate_limit(lambda: True, 429, header) as server, pytest.raises(UqbenchError, match=message):
        Fetcher().read(server.url)
    assert len(server.requests) == request_count


def test_rate_limit_pauses_every_thread(clock):
    fetcher = Fetcher()
    advance_clock = clock.sleep

    def read_in_another_thread(seconds):
        clock.sleep = advance_clock
        with ThreadPoolExecutor() as pool:
            assert pool.submit(fetcher.read, server.url).result() == BODY

    clock.sleep = read_in_another_thread
    with serve_with_rate_limit(lambda: clock.seconds < 30, 429, "30") as server:
        assert fetcher.read(server.url) == BODY
    assert (len(server.requests), clock.seconds) == (3, 30)


@pytest.mark.parametrize("supports_ranges", [True, False])
def test_only_progress_resets_the_retry_count(tmp_path, clock, supports_ranges):
    body = random.Random(0).randbytes(8 << 20)
    with serve_on_loopback(lambda path, query: body) as server:
        server.faults = ["cut", "busy"] * 7
        server.supports_ranges = supports_ranges
        with contextlib.nullcontext() if supports_ranges else pytest.raises(UqbenchError, match="5 tries"):
            Fetcher().save(server.url, tmp_path / "file", lambda path: None)
            assert (tmp_path / "file").read_bytes() == body
    assert len(server.requests) == (15 if supports_ranges else 5)
