"""Fills a folder on this machine in the background, so that its reader can begin with a part.

The reader is `engine.loader`, maybe in another process. While files are on their way, the download
holds a lock on the folder, from which `wait_for` tells a late file from one that will never come.
"""

import fcntl
import os
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from pathlib import Path
from threading import Thread

from quantcal_api.outcome import Cause
from quantcal_worker.common.errors import StageError
from quantcal_worker.storage.backend import REQUESTS_AT_ONCE

_POLL_SECONDS = 0.05


@contextmanager
def downloading(
    folder: Path, names: Sequence[str], fetch: Callable[[str], object]
) -> Iterator[None]:
    """Calls `fetch` in order for each file that the folder lacks. Each must appear there whole.

    The block ends once all are there. The error of a fetch takes the place of the block's own.
    """
    if not (missing := [name for name in names if not (folder / name).exists()]):
        yield
        return
    with _opened(folder) as lock, ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
        fcntl.flock(lock, fcntl.LOCK_SH)
        fetches = [pool.submit(fetch, name) for name in missing]

        def unlock_at_the_end() -> None:
            wait(fetches, return_when=FIRST_EXCEPTION)
            pool.shutdown(cancel_futures=True)
            fcntl.flock(lock, fcntl.LOCK_UN)

        (watcher := Thread(target=unlock_at_the_end)).start()
        try:
            yield
            watcher.join()
        except Exception:
            _raise_first_error(fetches)
            raise
        finally:
            for each in fetches:
                each.cancel()
            watcher.join()
        _raise_first_error(fetches)


def wait_for(folder: Path, name: str | Path) -> Path:
    """Returns the path of a file of the folder, once a download has put it there."""
    path = folder / name
    while not path.exists():
        if not _is_downloading(folder) and not path.exists():
            raise StageError(Cause.STORAGE_FAULT, f"the download of {path} has failed")
        time.sleep(_POLL_SECONDS)
    return path


def _is_downloading(folder: Path) -> bool:
    with _opened(folder) as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def _raise_first_error(fetches: Sequence[Future[object]]) -> None:
    for each in fetches:
        if each.done() and not each.cancelled():
            each.result()


@contextmanager
def _opened(folder: Path) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
