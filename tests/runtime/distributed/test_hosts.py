import numpy as np

from anygpu.runtime.distributed import hosts


def test_without_a_job_there_is_one_process():
    assert hosts.join(3) == hosts.World(0, (3,))


def test_rounds_carry_all_traffic_and_no_process_is_in_one_twice():
    rng = np.random.default_rng(0)
    for count in range(2, 9):
        traffic = rng.integers(0, 3, (count, count)) * (1 - np.eye(count, dtype=np.int64))
        carried = np.zeros_like(traffic)
        for size, pairs in hosts.rounds_of(traffic):
            senders, receivers = zip(*pairs, strict=True)
            assert len(set(senders)) == len(set(receivers)) == len(pairs)
            carried[senders, receivers] += size
        np.testing.assert_array_equal(carried, traffic)


def test_all_to_all_takes_one_round_for_each_peer():
    assert len(hosts.rounds_of(5 * (1 - np.eye(8, dtype=np.int64)))) == 7
