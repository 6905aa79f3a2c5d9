"""Times a mapper, here or in a process of the peer's own Python that answers one JSON line with another."""

from __future__ import annotations

import gc
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from benchmarks.peers.problems import Answer, Problem


class PeerError(Exception):
    """A peer could not be installed, or gave no answer."""


class Clock:
    """CPU seconds inside `with`, which leaves out setting a problem up and reading the result."""

    seconds = 0.0

    def __enter__(self) -> None:
        gc.collect()
        self._start = time.process_time()

    def __exit__(self, *_: object) -> None:
        self.seconds += time.process_time() - self._start


Search = Callable[[Problem, Clock], Answer]
Mapper = Callable[[Problem], Answer]


def timed(search: Search, problem: Problem) -> Answer:
    clock = Clock()
    return search(problem, clock)._replace(cpu_s=clock.seconds)


def serve(search: Search) -> None:
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # the peers print as they go
    for line in sys.stdin:
        reply: Answer | str
        try:
            reply = timed(search, Problem(*json.loads(line)))
        except Exception as error:  # whatever the peer raises is its answer to this problem
            reply = f"{type(error).__name__}: {error}"
        print(json.dumps(reply), file=answers, flush=True)


@contextmanager
def remote(python: Path, module: str, *arguments: str) -> Iterator[Mapper]:
    """The mapper that `module` serves. It works in a temporary folder, since the peers write files where they run."""
    variables = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2]), "OPENBLAS_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as folder, open(log := Path(folder, "log"), "w") as errors:
        pipe, command = subprocess.PIPE, [str(python), "-m", module, *arguments]
        process = subprocess.Popen(command, 0, stdin=pipe, stdout=pipe, stderr=errors, cwd=folder, env=variables)

        def ask(problem: Problem) -> Answer:
            assert process.stdin and process.stdout
            with suppress(BrokenPipeError):
                process.stdin.write(f"{json.dumps(problem)}\n".encode())
            line = process.stdout.readline()
            reply = json.loads(line) if line else f"it stopped: {last_line(log.read_text(errors='replace'))}"
            if isinstance(reply, str):
                raise PeerError(reply.splitlines()[0])
            return Answer(*reply)

        with process:
            try:
                yield ask
            finally:
                process.kill()


def last_line(output: str) -> str:
    return output.strip().rpartition("\n")[2] or "no message"
