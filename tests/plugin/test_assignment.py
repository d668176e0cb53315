import numpy as np
import pytest

from anygpu import compat
from anygpu.plugin.assignment import read_assignment


@pytest.mark.parametrize("ids", [[[0]], [[3]], [[2, 0, 1]], [[300], [0], [70000]], [[5, 4, 3], [0, 128, 127]]])
def test_devices_are_numbered_by_replica_and_then_partition(ids):
    options = compat.compile_options()
    options.num_replicas, options.num_partitions = np.shape(ids)
    options.device_assignment = compat.device_assignment(np.array(ids))
    assignment = read_assignment(options.SerializeAsString())
    assert ((assignment.replicas, assignment.partitions), assignment.device_ids) == (
        np.shape(ids),
        tuple(np.ravel(ids)),
    )
