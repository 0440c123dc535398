"""Two tiny kernels with known answers: they test the toolchain, and find the machine's limits."""

import time
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from strop.artifact.plan import Call, Plan, Program, Ref, TensorInfo
from strop.artifact.runner import Runner
from strop.device.client import Device
from strop.device.failures import ProgramFailure
from strop.errors import TuningError
from strop.target.cpu import Target
from strop.target.toolchain import Toolchain

_STREAMS = 4  # one stream of reads cannot keep a memory channel busy
_PEAK_STEPS = 200_000
_PROBE_SECONDS = 0.3

_KERNEL = """
typedef float vector __attribute__((vector_size({vector_bytes}), aligned(4)));
int probe(void *const *buffers, void *scratch, long long begin, long long end, const void *_) {{
    const vector *in = buffers[0];
    vector *out = buffers[1];
    for (long long task = begin; task < end; task++) {{
        const vector *x = in + task * {stride};
        vector {start};
        for (long long i = 0; i < {steps}; i++) {{
            {step}
        }}
        out[task] = {total};
    }}
    return 0;
}}
"""


@dataclass(frozen=True)
class Roofline:
    flops_per_second: float
    bytes_per_second: float

    def least_seconds(self, flops: float, bytes_moved: float) -> float:
        return max(flops / self.flops_per_second, bytes_moved / self.bytes_per_second)


def check_chain(device: Device, cc: str | None) -> None:
    """Build, run and check one known-good kernel, so that later failures can be told apart."""
    steps = 16
    program = _summing_program(Toolchain(device.target, cc), device.threads, steps, cache=False)
    try:
        device.write("probe/ones", np.ones(program.plan.inputs[0].shape, np.float32))
        device.load("probe", program, ["probe/ones"])
        device.run("probe", ["probe/sums"], timeout=10)
        fault = "" if np.all(device.read("probe/sums") == _STREAMS * steps) else "a wrong answer"
    except ProgramFailure as failure:
        fault = failure.summary
    if fault:
        raise TuningError(
            f"a known-good test kernel failed: {fault}",
            "The compiler's output does not work on this device, so nothing was tuned.",
            remedy="leave --cc out to use the bundled compiler" if cc else None,
        )
    device.free("probe", "probe/ones", "probe/sums")


def measure_roofline(target: Target, threads: int) -> Roofline:
    """The multiply-add peak and the rate of reading from main memory, on this machine."""
    toolchain = Toolchain(target)
    chains = target.registers * 3 // 4
    peak = _program(
        toolchain,
        threads,
        stride=chains + 2,
        steps=_PEAK_STEPS,
        starts=[f"x[{n + 2}]" for n in range(chains)],
        update="{sum} = {sum} * x[0] + x[1];",
    )
    flops = 2 * chains * target.lanes * _PEAK_STEPS * threads
    footprint = min(max(8 * target.l3_bytes, 64 << 20), 512 << 20)
    stream = _summing_program(
        toolchain, threads, footprint // (4 * target.lanes * _STREAMS * threads)
    )
    return Roofline(
        flops / _fastest_run(peak, threads),
        stream.plan.inputs[0].nbytes / _fastest_run(stream, threads),
    )


def _summing_program(toolchain: Toolchain, tasks: int, steps: int, cache: bool = True) -> Program:
    update = f"{{sum}} += x[{{n}} * {steps} + i];"
    return _program(toolchain, tasks, _STREAMS * steps, steps, ["{0}"] * _STREAMS, update, cache)


def _program(
    toolchain: Toolchain,
    tasks: int,
    stride: int,
    steps: int,
    starts: list[str],
    update: str,
    cache: bool = True,
) -> Program:
    """Each task has `stride` vectors of input, and applies `update` to each sum `steps` times."""
    lanes = toolchain.target.lanes
    sums = [f"sum{n}" for n in range(len(starts))]
    source = _KERNEL.format(
        vector_bytes=4 * lanes,
        stride=stride,
        steps=steps,
        start=", ".join(f"{name} = {start}" for name, start in zip(sums, starts, strict=True)),
        step=" ".join(update.format(sum=name, n=n) for n, name in enumerate(sums)),
        total=" + ".join(sums),
    )
    code = toolchain.compile(source, ["probe"], cache=cache, timeout=10)
    plan = Plan(
        inputs=(TensorInfo("in", (tasks, stride, lanes), "float32"),),
        outputs=(TensorInfo("out", (tasks, lanes), "float32"),),
        calls=(Call(code.entries["probe"], tasks, (Ref("input"), Ref("output"))),),
        arena_bytes=0,
        weights_bytes=0,
        scratch_bytes=0,
    )
    return Program(plan, code.blob)


def _fastest_run(program: Program, threads: int) -> float:
    inputs: list[NDArray[Any]] = [np.full(program.plan.inputs[0].shape, 0.5, np.float32)]
    outputs: list[NDArray[Any]] = [np.empty(program.plan.outputs[0].shape, np.float32)]
    with Runner(program, threads) as runner:
        end = time.monotonic() + _PROBE_SECONDS
        times = runner.profile(inputs, outputs)
        while time.monotonic() < end:
            times += runner.profile(inputs, outputs)
    return min(times)
