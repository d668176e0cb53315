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


# Registering the plug-in


def register_backend(platform: str, factory: Any, priority: int, fail_quietly: bool) -> None:
    """JAX calls the factory when it starts its back ends, if the platform is wanted."""
    from jax._src import xla_bridge

    xla_bridge.register_backend_factory(platform, factory, priority=priority, fail_quietly=fail_quietly)


def registered_platforms() -> set[str]:
    from jax._src import xla_bridge

    return set(xla_bridge._backend_factories)


def pjrt_client(platform: str, api_capsule: Any, options: dict[str, int]) -> Any:
    from jaxlib import xla_client

    if not xla_client.pjrt_plugin_loaded(platform):
        xla_client.load_pjrt_plugin_with_c_api(platform, api_capsule)
        xla_client.initialize_pjrt_plugin(platform)
    # Given the job's coordination client, jaxlib would watch the other processes, and complain of them at exit.
    return xla_client.make_c_api_client(platform, options, None)


def device_assignment(ids: Any) -> Any:
    """From an array of device ids, by replica and then by partition."""
    from jaxlib import _jax

    return _jax.DeviceAssignment.create(ids)


def allow_donation(platform: str) -> None:
    from jax._src.interpreters import mlir

    mlir._platforms_with_donation.append(platform)


def allow_persistent_cache(platform: str) -> None:
    """JAX has a fixed list of the platforms whose executables it saves."""
    from jax._src import compilation_cache, xla_bridge

    is_cache_used = compilation_cache.is_cache_used

    def as_for_cpu(backend: Any) -> bool:
        return is_cache_used(xla_bridge.get_backend("cpu") if backend.platform == platform else backend)

    setattr(compilation_cache, "is_cache_used", as_for_cpu)  # noqa: B010


def assume_row_major_results() -> None:
    """`Compiled.out_info` and `output_formats` assert that a back end has told its layouts.

    If we told ours through PJRT, JAX would refuse programs that ask for another one, which we run all the same.
    """
    from jax._src import stages
    from jax.experimental.layout import Format, Layout

    told: Any = getattr(stages.Compiled, "_output_formats_flat", None)

    def formats(compiled: Any) -> Any:
        try:
            return told.fget(compiled)
        except AssertionError:
            results = zip(compiled._executable.out_avals, compiled._executable._out_shardings, strict=True)
            return [Format(Layout(tuple(range(aval.ndim)), ()), sharding) for aval, sharding in results]

    setattr(stages.Compiled, "_output_formats_flat", property(formats))  # noqa: B010


def array_class() -> Any:
    from jax._src import array

    return array.ArrayImpl


# Callbacks


def lower_callbacks_with(platform: str, emit: Any) -> None:
    """Have `emit` stand in for JAX's `emit_python_callback` on the platform, for every kind of callback."""
    from jax._src import callback, checkify, debugging
    from jax._src.interpreters import mlir
    from jax.interpreters import mlir as public_mlir

    emit_elsewhere = callback.emit_python_callback

    def emit_python_callback(context: Any, *arguments: Any, **keywords: Any) -> Any:
        is_ours = tuple(context.module_context.platforms) == (platform,)
        return (emit if is_ours else emit_elsewhere)(context, *arguments, **keywords)

    for module in (callback, public_mlir):
        setattr(module, "emit_python_callback", emit_python_callback)  # noqa: B010
    mlir.register_lowering(debugging.debug_callback_p, debugging.debug_callback_lowering, platform=platform)
    mlir.register_lowering(debugging.debug_print_p, debugging.debug_print_lowering_rule, platform=platform)
    mlir.register_lowering(checkify.check_p, checkify.check_lowering_rule, platform=platform)


def emit_custom_call(
    context: Any, target: str, config: str, operands: Any, result_avals: Any, has_side_effect: bool, sharding: Any
) -> list[Any]:
    """A result whose aval is None is a token. `sharding`, if any, has no entry for it, and it comes first."""
    from jax._src import core, sharding_impls
    from jax._src.interpreters import mlir

    avals = [core.abstract_token if aval is None else aval for aval in result_avals]
    call = mlir.custom_call(
        target,
        result_types=[mlir.aval_to_ir_type(context.module_context, aval) for aval in avals],
        operands=operands,
        backend_config=config,
        has_side_effect=has_side_effect,
    )
    if isinstance(sharding, sharding_impls.SdyArrayList) and len(sharding.shardings) < len(avals):
        devices = sharding.shardings[0].logical_device_ids
        token = type(sharding.shardings[0])(mesh_shape=(), dim_shardings=(), logical_device_ids=devices)
        sharding = sharding_impls.SdyArrayList((token, *sharding.shardings))
    if sharding is not None:
        mlir.set_sharding(context.module_context, call, sharding)
    return list(call.results)


# Linear algebra


def pivoted_qr_primitive() -> Any:
    from jax._src.lax import linalg

    return linalg.geqp3_p


# Users' kernels


def lower_pallas_with(platform: str, rule: Any) -> None:
    """Add `rule` to those that Pallas picks from by platform. Registering it would import Pallas at start-up."""
    from jax._src.interpreters import mlir

    pick = mlir.lower_per_platform

    def lower_per_platform(context: Any, description: str, rules: Any, default: Any, /, *rest: Any, **keys: Any) -> Any:
        if description == "pallas_call" and default is None:
            rules = {**rules, platform: rule}
        return pick(context, description, rules, default, *rest, **keys)

    setattr(mlir, "lower_per_platform", lower_per_platform)  # noqa: B010


def has_lowering(primitive: Any, platform: str) -> bool:
    from jax._src.interpreters import mlir

    return primitive in mlir._lowerings or primitive in mlir._platform_specific_lowerings[platform]


def written_references(jaxpr: Any) -> list[int]:
    """The numbers of the arguments that a jaxpr stores to."""
    from jax._src.state import types

    written = {effect.input for effect in jaxpr.effects if isinstance(effect, types.WriteEffect | types.AccumEffect)}
    return [number for number, argument in enumerate(getattr(jaxpr, "jaxpr", jaxpr).invars) if argument in written]


def scan_operands(operands: Any, parameters: Any) -> tuple[list[Any], list[Any], list[Any]]:
    """The constants, the carry and the scanned arrays among a scan's operands."""
    if "ft_in" in parameters:
        first, carried, _ = (len(list(part)) for part in parameters["ft_in"].unpack())
    else:
        first, carried = parameters["num_consts"], parameters["num_carry"]
    return list(operands[:first]), list(operands[first : first + carried]), list(operands[first + carried :])


def varying_alike(arrays: list[Any]) -> list[Any]:
    """Within `shard_map`, the arrays cast so that each varies over every mesh axis that any does."""
    from jax._src import core

    return list(core.auto_insert_reshard(*arrays))
