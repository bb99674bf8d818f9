"""From a program and settings to an engine that has been checked against the original."""

import json
import pickle
import warnings
from dataclasses import astuple, replace

from jax.errors import JaxRuntimeError

from atomjit.potential.engine import Engine
from atomjit.potential.executables import code_version, machine_key
from atomjit.potential.network import Network
from atomjit.potential.report import Comparison, Report, compare_with_probes, describe, probe_results
from atomjit.potential.settings import Settings
from atomjit.program.plan import Plan, as_captured, optimise
from atomjit.program.program import Program
from atomjit.structures.result import Result
from atomjit.support.cache import cached, digest
from atomjit.support.errors import ConversionError, ModelError


def planned(program: Program, key: str | None, tables: bool, for_cpu: bool = False) -> Plan:
    """`key` names the program in the cache on disk. With None, nothing is kept."""
    if key is None:
        return optimise(program, tables, for_cpu)
    name = digest(key, code_version(), str((tables, for_cpu)))
    return pickle.loads(cached("plans", name, lambda: pickle.dumps(optimise(program, tables, for_cpu))))


def _checked(program: Program, key: str | None, settings: Settings, fused: bool) -> tuple[Engine, Report]:
    device = settings.device
    tables = fused and settings.dtype == "float32" and device.platform in ("cpu", "gpu")
    plan = planned(program, key, tables, for_cpu=tables and device.platform == "cpu")
    engine = Engine(program, Network(plan, settings.dtype, device, fused))

    def check() -> bytes:
        report = describe(engine, compare_with_probes(engine))
        if not report.passed:
            raise ConversionError(
                f"The converted model differs from its original, so it was refused.\n{report}\nIf the differences are "
                'small, the model may be too sensitive for float32: try dtype="float64". If only forces and stress '
                "differ, look for a custom backward pass or a gradient that is NaN on padding."
            )
        return json.dumps([astuple(comparison) for comparison in report.comparisons]).encode()

    # Only a pass is kept, and only for this very code on this very hardware.
    name = digest(key or "", engine.network.form, code_version(), machine_key(device))
    rows = json.loads(cached("checks", name, check) if key else check())
    return engine, describe(engine, tuple(Comparison(*row) for row in rows))


def assemble(program: Program, key: str | None, settings: Settings) -> tuple[Engine, Report]:
    # The GPU kernel has not been run on hardware, so it must be asked for.
    if settings.kernel == "xla" or (settings.kernel == "auto" and settings.device.platform != "cpu"):
        return _checked(program, key, settings, fused=False)
    try:
        engine, report = _checked(program, key, settings, fused=True)
    except (ModelError, JaxRuntimeError) as error:  # the second where a GPU's driver refuses the kernels
        if settings.kernel == "fused":
            raise
        fallback = _checked(program, key, settings, fused=False)
        warnings.warn(f"{program.name} runs on XLA, many times slower than it could. {error}", stacklevel=4)
        return fallback
    if settings.kernel == "fused" and not engine.network.fused:
        raise ModelError(
            f"{program.name} has no convolution that can be fused in {settings.dtype} on {settings.device}. "
            'Use kernel="auto".'
        )
    return engine, report


def with_new_probes(program: Program, device: object) -> tuple[Program, Engine]:
    """After a change of weights, take the probes' results from the unoptimised graph in float64."""
    engine = Engine(program, Network(as_captured(program), "float64", device, fused=False))
    results = [result for result in probe_results(engine, batched=True) if isinstance(result, Result)]
    if len(results) < len(program.probes):
        raise ModelError(
            "With these weights the model gives NaN or infinite results. Check the training that made them."
        )
    probes = tuple(replace(probe, expected=result) for probe, result in zip(program.probes, results, strict=True))
    return replace(program, probes=probes, reference="the captured graph in float64, with changed weights"), engine
