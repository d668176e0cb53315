"""Every private name of JAX and jaxlib that we use. Imports are local, so that importing this costs nothing."""

from typing import Any

# Several hosts and the borrowed partitioner


def distributed_state() -> Any:
    """What `jax.distributed.initialize` set: client (else None), process_id, num_processes, coordinator_address."""
    from jax._src import distributed

    return distributed.global_state


def bind_cpu_collectives(address: str) -> None:
    """Make JAX's own CPU back end listen at `address`, and not wherever the machine's name resolves to."""
    from jax._src import xla_bridge
    from jaxlib import _jax

    def make_client() -> Any:
        return xla_bridge.make_cpu_client(_jax.make_gloo_tcp_collectives(distributed_state().client, address))

    xla_bridge.register_backend_factory("cpu", make_client, priority=0, fail_quietly=False)


def coordination_service(endpoint: str, process_count: int) -> Any:
    from jaxlib import _jax

    return _jax.get_distributed_runtime_service(endpoint, process_count)


def coordination_client(endpoint: str, process_index: int, timeout_seconds: int) -> Any:
    from jaxlib import _jax

    return _jax.get_distributed_runtime_client(endpoint, process_index, init_timeout=timeout_seconds)


def private_cpu_client(device_count: int) -> Any:
    """A CPU client that JAX does not know of."""
    from jaxlib import _jax

    return _jax.get_tfrt_cpu_client(num_devices=device_count)


def gloo_client(coordination: Any, process_index: int, process_count: int, address: str) -> Any:
    """A CPU client that JAX does not know of, with one device in each process. It listens at `address`."""
    from jaxlib import _jax

    collectives = _jax.make_gloo_tcp_collectives(coordination, address)
    return _jax.get_tfrt_cpu_client(False, coordination, process_index, process_count, collectives, 1)


def compile_options(serialised: bytes = b"") -> Any:
    from jaxlib import _jax

    return _jax.CompileOptions.ParseFromString(serialised) if serialised else _jax.CompileOptions()


def compile_on_all_devices(client: Any, module: Any, options: Any) -> Any:
    """Compile for the client's devices in order, as `options.num_replicas` times `options.num_partitions`."""
    import numpy as np
    from jaxlib import _jax

    devices = client.devices()
    ids = np.reshape([device.id for device in devices], (options.num_replicas, options.num_partitions))
    options.device_assignment = _jax.DeviceAssignment.create(ids)
    return client.compile_and_load(module, _jax.DeviceList(tuple(devices)), options)


def execute_on_own_device(executable: Any, arrays: Any) -> Any:
    """Run on this process's one device, from NumPy arrays to NumPy arrays. Aligned ones are not copied."""
    import jax
    import numpy as np
    from jaxlib import xla_client

    devices = executable.local_devices()
    sharding = jax.sharding.SingleDeviceSharding(devices[0])
    inputs = [
        xla_client.batched_device_put(jax.core.ShapedArray(x.shape, x.dtype), sharding, [x], devices, True)
        for x in arrays
    ]
    outputs = executable.execute_sharded(inputs).disassemble_into_single_device_arrays()
    return [np.from_dlpack(shard.block_until_ready()) for (shard,) in outputs]


def spmd_shardings(hlo_module: bytes) -> tuple[tuple[bytes, ...], tuple[bytes, ...]]:
    """A partitioned HloModuleProto's argument and result shardings, as OpSharding messages in the tiled form."""
    from jaxlib import xla_client

    def tiled(message: Any) -> bytes:
        return bytes(xla_client.HloSharding.from_proto(message).v3_to_v2_sharding().to_proto().SerializeToString())

    module = xla_client.hlo.HloModule.from_serialized_hlo_module_proto(hlo_module)
    output = module.spmd_output_sharding
    results = () if output is None else output.tuple_shardings if output.type == output.Type.TUPLE else (output,)
    return tuple(map(tiled, module.spmd_parameters_shardings or ())), tuple(map(tiled, results))
