import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.backend import get_compile_options

from anygpu.plugin.compile_options import read_assignment


@pytest.mark.parametrize("ids", [[[0]], [[3]], [[2, 0, 1]], [[300], [0], [70000]], [[5, 4, 3], [0, 128, 127]]])
def test_devices_are_numbered_by_replica_and_then_partition(ids):
    options = get_compile_options(*np.shape(ids), device_assignment=np.array(ids))
    assignment = read_assignment(options.SerializeAsString())
    assert (assignment.replicas, assignment.partitions) == np.shape(ids)
    assert assignment.device_ids == tuple(np.ravel(ids))
    assert assignment.serialized == options.device_assignment.serialize()


def test_without_an_assignment_the_first_devices_are_used():
    assert read_assignment(get_compile_options(2, 3).SerializeAsString()).device_ids == tuple(range(6))


def test_compiler_options_are_checked():
    assert jax.jit(jnp.negative, compiler_options={"xla_embed_ir_in_executable": True})(2.0) == -2
    with pytest.raises(jax.errors.JaxRuntimeError, match="No such compile option: 'xla_go_faster'"):
        jax.jit(jnp.negative, compiler_options={"xla_go_faster": True})(2.0)
