"""Work for another thread, which takes all that has gathered in one go."""

import itertools
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Generic, TypeVar

Job = TypeVar("Job")
Result = TypeVar("Result")


class Backlog(Generic[Job, Result]):
    """`work` gives one result for each job. The thread ends whenever nothing is left, so exit waits for no more."""

    def __init__(self, work: Callable[[Sequence[Job]], list[Result]]) -> None:
        self._work = work
        self._lock = threading.Lock()
        self._waiting: list[tuple[Sequence[Job], Future[list[Result]]]] = []
        self._is_served = False

    def add(self, jobs: Sequence[Job]) -> Future[list[Result]] | None:
        """None if no thread is to be had."""
        future: Future[list[Result]] = Future()
        with self._lock:
            if not self._is_served:
                try:
                    threading.Thread(target=self._serve, name="anygpu builds", daemon=False).start()
                except RuntimeError:  # Python is shutting down
                    return None
            self._is_served = True
            self._waiting.append((jobs, future))
        return future

    def _serve(self) -> None:
        while True:
            with self._lock:
                taken, self._waiting = self._waiting, []
                self._is_served = bool(taken)
            if not taken:
                return
            self._answer(taken)

    def _answer(self, taken: list[tuple[Sequence[Job], Future[list[Result]]]]) -> None:
        try:
            results = iter(self._work([job for jobs, _ in taken for job in jobs]))
        except Exception as error:
            if len(taken) == 1:
                return taken[0][1].set_exception(error)
            for each in taken:  # so that only the one at fault fails
                self._answer([each])
        else:
            for jobs, future in taken:
                future.set_result(list(itertools.islice(results, len(jobs))))
