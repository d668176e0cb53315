"""Tries each thing that rests on JAX's private names, so that a release that broke one is named as the cause."""

import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from anygpu import features
from anygpu.features import Feature
from anygpu.runtime.isolation import IsolatedError, isolated
from anygpu.tools.diagnosis.finding import Finding
from anygpu.tools.diagnosis.software import NEWEST_TESTED_JAX, installed_version

JAX_FIX = f"Upgrade jax-anygpu, or run `pip install jax=={NEWEST_TESTED_JAX}`."


def check_features(device_id: str) -> Iterator[Finding]:
    """The device is known to give right results."""
    jax = f"jax {installed_version('jax')}"
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        variables = {"ANYGPU_DEVICE": device_id, "ANYGPU_VIRTUAL_DEVICES": "2", "ANYGPU_HOST_OPS": "allow"}
        variables |= {"JAX_PLATFORMS": "anygpu", "JAX_PLATFORM_NAME": "", "JAX_COMPILATION_CACHE_DIR": folder}
        try:
            faults = isolated(try_features, 180, variables)
        except IsolatedError as error:
            yield Finding("features", "warning", f"Trying the features of {jax} {error}", JAX_FIX)
            return
    for name, fault in faults.items():
        yield Finding("features", "warning", f"With {jax}, {name} does not work. {fault}", JAX_FIX)
    if not faults:
        yield Finding("features", "ok", f"Callbacks, donation, Pallas, caching and the rest work with {jax}.")


def try_features() -> dict[str, str]:
    """What is wrong with each feature that does not work."""
    import jax

    faults = {}
    for feature in Feature:
        try:
            fault = "" if feature not in _TRIALS or _TRIALS[feature](jax, jax.numpy.eye(2)) else "It had no effect."
        except Exception as error:
            fault = f"{type(error).__name__}: {error}"
        if fault := features.misfit(feature) or fault:
            faults[feature.value] = fault
    return faults


def _buffer_callback(jax: Any, x: Any) -> bool:
    from jax.experimental.buffer_callback import buffer_callback

    return bool(buffer_callback(lambda _, result: result.fill(3), x)().sum() == 12)


def _donation(jax: Any, x: Any) -> bool:
    jax.jit(lambda x: x + 1, donate_argnums=0)(x)
    return bool(x.is_deleted())


def _option_check(jax: Any, x: Any) -> bool:
    try:
        jax.jit(abs, compiler_options={"no_such_option": 1})(x)
    except jax.errors.JaxRuntimeError:
        return True
    return False


def _pallas(jax: Any, x: Any) -> bool:
    from jax.experimental import pallas

    def double(source: Any, result: Any) -> None:
        result[...] = jax.lax.fori_loop(0, 2, lambda _, total: total + source[...], jax.numpy.zeros_like(source))

    return bool(pallas.pallas_call(double, jax.ShapeDtypeStruct(x.shape, x.dtype))(x).sum() == 4)


def _partitioner(jax: Any, x: Any) -> bool:
    rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:2], ("rows",)), jax.P("rows"))
    return bool(jax.device_put(x, rows).sum() == 2)


def _persistent_cache(jax: Any, x: Any) -> bool:
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.jit(lambda x: x * 7)(x)
    return any(Path(jax.config.jax_compilation_cache_dir).glob("jit__lambda*"))


def _profiler(jax: Any, x: Any) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            (x + x).block_until_ready()
        return any(b"Stream #1(anygpu)" in file.read_bytes() for file in Path(folder).rglob("*.xplane.pb"))


def _raw_kernel(jax: Any, x: Any) -> bool:
    from anygpu import compat

    return len(compat.varying_alike([x])) == 1


# Each is given jax and the identity of order 2. The other features can only fail at start-up, or in a pod.
_TRIALS: dict[Feature, Callable[[Any, Any], Any]] = {
    Feature.CALLBACKS: lambda jax, x: jax.pure_callback(abs, jax.ShapeDtypeStruct(x.shape, x.dtype), -x).sum() == 2,
    Feature.BUFFER_CALLBACKS: _buffer_callback,
    Feature.COST_ANALYSIS: lambda jax, x: jax.jit(lambda x: x @ x).lower(x).cost_analysis()["flops"],
    Feature.DLPACK: lambda jax, x: jax.numpy.from_dlpack(x).device == x.device,
    Feature.DONATION: _donation,
    Feature.EXPORT: lambda jax, x: jax.export.export(jax.jit(jax.lax.linalg.lu))(x),
    Feature.OPTION_CHECK: _option_check,
    Feature.PALLAS: _pallas,
    Feature.PARTITIONER: _partitioner,
    Feature.PERSISTENT_CACHE: _persistent_cache,
    Feature.PIVOTED_QR: lambda jax, x: jax.lax.linalg.qr(x, pivoting=True)[2].sum() == 1,
    Feature.PROFILER: _profiler,
    Feature.RAW_KERNELS: _raw_kernel,
}
