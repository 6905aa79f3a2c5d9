"""Solves points side by side, and gives their rows in order. Only a window of them is under way at any time."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import partial
from itertools import chain, islice
from typing import Any

from autotile.errors import Error, InputError
from autotile.sweep.points import Point, Row, failed, solved

Rows = Generator[tuple[Point, Row], None, None]

_WINDOW = 64  # points for each worker, so that one slow point does not leave the others idle
_SHIFT = 1500  # points for each worker before all are replaced: islpy loses a few kB a plan
_DIED = "the worker died on this point, again and again; it may have run out of memory"


def _in_order(submit: Callable[[Point], Any], points: Iterator[Point], begun: deque[list[Any]], window: int) -> Rows:
    """After an error, `begun` has the points that are taken and have no row yet."""
    while True:
        for point in islice(points, window - len(begun)):
            begun.append([point, None])
            begun[-1][1] = submit(point)
        if not begun:
            return
        row = begun[0][1].result()
        yield begun.popleft()[0], row


def in_processes(points: Iterator[Point], workers: int) -> Rows:
    """When a worker dies, the next point is tried alone, so that only a point that kills it is blamed."""
    waiting: deque[Point] = deque()
    while True:
        begun: deque[list[Any]] = deque()
        rest = chain(_drained(waiting), points)
        try:
            for first in rest:
                with _pool(workers) as submit:
                    shift = chain([first], islice(rest, _SHIFT * workers))
                    yield from _in_order(submit, shift, begun, _WINDOW * workers)
            return
        except BrokenProcessPool:
            waiting.extendleft(point for point, _ in reversed(begun))
        point = waiting.popleft()
        yield point, _alone(point) or _alone(point) or failed(point, _DIED)


def _drained(points: deque[Point]) -> Iterator[Point]:
    while points:
        yield points.popleft()


def _alone(point: Point) -> Row | None:
    with contextlib.suppress(BrokenProcessPool), _pool(1) as submit:
        return dict(submit(point).result())
    return None


@contextlib.contextmanager
def _pool(workers: int) -> Iterator[Callable[[Point], Any]]:
    others = set(multiprocessing.active_children())
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), initializer=_start_worker)

    def submit(point: Point) -> Any:
        with _interrupts_held():  # a worker inherits that, and so prints nothing at a Ctrl-C while it starts
            return pool.submit(solved, point)

    try:
        yield submit
    finally:
        for worker in set(multiprocessing.active_children()) - others:
            worker.kill()
        pool.shutdown()


@contextlib.contextmanager
def _interrupts_held() -> Iterator[None]:
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _start_worker() -> None:
    def outlive_nobody() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides
    threading.Thread(target=outlive_nobody, daemon=True).start()


@contextlib.contextmanager
def dask_client(address: str) -> Iterator[Any]:
    try:
        from distributed import Client
    except ImportError:
        raise InputError("--dask needs Dask; in autotile's checkout, run: pip install '.[dask]'") from None
    logging.getLogger("distributed").setLevel(logging.CRITICAL)
    try:
        client = Client(address, timeout=10, set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"no scheduler answers there: {error}", f"--dask {address}") from None
    with client:
        yield client


def on_dask(points: Iterator[Point], client: Any) -> Rows:
    """Dask itself hands the points of a dead worker to the others."""
    from distributed import KilledWorker

    begun: deque[list[Any]] = deque()
    window = _WINDOW * max(sum(client.nthreads().values()), 2)
    while True:
        try:
            # The point is bound into the function, so that Dask does not search it for tasks.
            yield from _in_order(lambda point: client.submit(partial(solved, point), pure=False), points, begun, window)
            return
        except KilledWorker:
            yield (point := begun.popleft()[0]), failed(point, _DIED)
        except (Exception, asyncio.CancelledError) as error:
            cause = "the cluster failed, and the same command resumes; its workers need this autotile too"
            raise Error(f"{cause}: {error!r}") from None
