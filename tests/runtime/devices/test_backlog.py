import threading

import pytest

from anygpu.runtime.devices.backlog import Backlog


def test_jobs_that_gather_are_done_together_and_fail_alone():
    started, may_go_on, rounds = threading.Event(), threading.Event(), []

    def work(jobs):
        started.set()
        may_go_on.wait()
        rounds.append(list(jobs))
        return [12 // job for job in jobs]

    backlog = Backlog(work)
    first = backlog.add([1])
    started.wait()
    second, faulty, last = backlog.add([2, 3]), backlog.add([0]), backlog.add([4])
    may_go_on.set()
    assert (first.result(), second.result(), last.result()) == ([12], [6, 4], [3])
    assert rounds[:2] == [[1], [2, 3, 0, 4]]
    with pytest.raises(ZeroDivisionError):
        faulty.result()
