"""Downloading one file, with time-outs and retries, and without ever showing its URL's secrets."""

import logging
import os
import queue
import re
import threading
import time
from collections.abc import Generator
from contextlib import closing, suppress
from pathlib import Path

from pytest_ortrocm import web
from pytest_ortrocm.data.task import Task
from pytest_ortrocm.errors import InputError
from pytest_ortrocm.web import Transient

RETRY_PAUSES: tuple[float, ...] = (1, 2, 4)
DEFAULT_TIMEOUT = "20"
BLOCK = 64 * 1024
THREAD_NAME = "ortrocm-download"


# What the downloading thread posts: the announced size, then blocks, then an error or None for the end.
Message = int | bytes | Exception | None


def is_url(text: str) -> bool:
    return re.match(r"[a-zA-Z][\w+.-]*://", text) is not None


def shown(url: str) -> str:
    """The host and the file's name. A token can be anywhere else: in the user name, the folders or the query."""
    if not is_url(url) or url[:5].lower() == "file:":
        return re.sub(r"^[^/]*:[^/]*@", "", url).partition("?")[0]
    scheme, _, rest = url.partition("://")
    place, *_ = re.split("[?#]", rest)
    if "@" in rest and "@" not in place.partition("/")[0]:
        return f"{scheme}://..."  # it could be a password with a slash in it
    host, *path = place.split("/")
    name = re.split("[;&]", path[-1])[0] if path else ""
    folders = ".../" if len(path) > 1 else ""
    return f"{scheme}://{host.rpartition('@')[2]}/{folders}{name}"


def download(url: str, path: Path, task: Task) -> None:
    if not url.lower().startswith(("http://", "https://")):
        raise InputError("only http:, https: and file: URLs, and plain paths, can be fetched")
    timeout = _timeout()
    task.say(f"downloading {shown(url)}")
    try:
        web.retry(lambda: _try_once(url, path, timeout, task), RETRY_PAUSES, task.say, sleep=task.pause)
    except Transient as error:
        raise InputError(f"{error}; gave up after {len(RETRY_PAUSES) + 1} tries") from None


def _timeout() -> float:
    text = os.environ.get("ORTROCM_FETCH_TIMEOUT") or DEFAULT_TIMEOUT
    with suppress(ValueError):
        if 0 < float(text) <= 86400:
            return float(text)
    raise InputError(f"ORTROCM_FETCH_TIMEOUT: expected seconds, above 0 and up to 86400, not {text!r}")


def _try_once(url: str, path: Path, timeout: float, task: Task) -> None:
    # A thread does the blocking calls, so that neither a silent server nor a slow name look-up delays a cancel.
    inbox: queue.Queue[Message] = queue.Queue(maxsize=64)
    abandoned = threading.Event()

    def post(item: Message) -> bool:
        while not abandoned.is_set():
            with suppress(queue.Full):
                inbox.put(item, timeout=0.1)
                return True
        return False

    def pump() -> None:
        try:
            with closing(_receive(url, timeout)) as items:
                for item in items:
                    if not post(item):
                        return
            post(None)
        except Exception as error:
            post(error if isinstance(error, InputError) else InputError(web.cause(error)))

    import requests  # noqa: F401  (here, so that loading it does not count as the server's silence)

    threading.Thread(target=pump, name=THREAD_NAME, daemon=True).start()
    try:
        _store(inbox, path, timeout, task)
    finally:
        abandoned.set()


def _store(inbox: queue.Queue[Message], path: Path, timeout: float, task: Task) -> None:
    size = total = 0
    deadline = time.monotonic() + timeout
    with path.open("wb") as file:
        while True:
            of_total = f" of {total / 2**20:.1f}" if total else ""
            task.tick(f"downloaded {size / 2**20:.1f}{of_total} MiB")
            try:
                item = inbox.get(timeout=0.05)
            except queue.Empty:
                if time.monotonic() > deadline:
                    raise Transient(f"timed out: the server stalled for {timeout:g} s") from None
                continue
            if item is None:
                break
            if isinstance(item, Exception):
                raise item
            if isinstance(item, int):
                total = item
            else:
                size += file.write(item)
            task.check_size(max(size, total))
            deadline = time.monotonic() + timeout
    if size < total:
        raise Transient("the connection closed early")


def _not_ours(record: logging.LogRecord) -> bool:
    return record.threadName != THREAD_NAME


def _receive(url: str, timeout: float) -> Generator[int | bytes, None, None]:
    """The size that the server announces (0 if none), and then the file's blocks."""
    import requests
    import urllib3

    for name in ("urllib3.connection", "urllib3.connectionpool"):
        logging.getLogger(name).addFilter(_not_ours)  # they log URLs, and pytest shows logs
    try:
        with requests.get(url, stream=True, timeout=timeout, headers={"Accept-Encoding": "identity"}) as response:
            if web.is_transient(response.status_code):
                raise Transient(web.status_text(response.status_code), web.retry_after(response.headers))
            if response.status_code != 200:
                raise InputError(web.status_text(response.status_code))
            length = response.headers.get("Content-Length", "")
            yield int(length) if length.isdecimal() else 0
            # Not decoded: some servers label a .tar.gz as gzip-encoded, and the digest is that of the file.
            yield from response.raw.stream(BLOCK, decode_content=False)
    except (requests.exceptions.SSLError, requests.TooManyRedirects) as error:
        raise InputError(web.cause(error)) from None
    except ValueError:
        raise InputError("not a valid URL") from None
    except (requests.RequestException, urllib3.exceptions.HTTPError) as error:
        raise Transient(web.cause(error)) from None
