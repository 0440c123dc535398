"""Show how the cost of compiling grows with the model, and how fast candidates are tried.

Every command starts from empty records and a cold kernel cache.
"""

import argparse
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import harness
import numpy as np
from harness import HERE, MIB, PATIENCE, Case, Json

_GROWTH = 10


def resnet50(args: argparse.Namespace) -> list[Case]:
    return [replace(*harness.cases(args, ["resnet50"]), work=args.work / "scaling")]


def chains(kind: str, args: argparse.Namespace) -> list[Case]:
    cases = []
    for layers in (args.layers, _GROWTH * args.layers):
        model = args.work / "scaling" / f"{kind}-{layers}-layers.onnx"
        command = [sys.executable, HERE / "make_chain.py", model, str(layers), kind]
        subprocess.run(command, check=True, timeout=PATIENCE)
        cases.append(Case(model, args.threads[0], model.parent))
    return cases


def batches(args: argparse.Namespace) -> list[Case]:
    (source,) = harness.cases(args, ["resnet18"])
    cases = []
    for batch in (1, _GROWTH):
        folder = args.work / "scaling"
        case = Case(folder / f"resnet18-batch-{batch}.onnx", source.threads, folder)
        case.model.unlink(missing_ok=True)
        case.model.symlink_to(source.model.resolve())
        with np.load(source.inputs) as sample:
            np.savez(case.inputs, **{name: x.repeat(batch, 0) for name, x in sample.items()})
        cases.append(case)
    return cases


# Each gives a model, and perhaps one that is ten times as large.
COMPILES: dict[str, Callable[[argparse.Namespace], list[Case]]] = {
    "resnet50": resnet50,
    "repeated": partial(chains, "repeated"),
    "distinct": partial(chains, "distinct"),
    "batch": batches,
}


def measure(part: str, args: argparse.Namespace) -> Iterator[Json]:
    if part == "candidates":
        case = replace(*harness.cases(args, ["lenet"]), work=args.work / "scaling")
        yield {"model": case.name, **harness.build_afresh(case, "tuned", args.budget)}
        return
    smaller = None
    for case in COMPILES[part](args):
        built = {"model": case.name, **harness.build_afresh(case, "untuned")}
        if smaller:
            built["growth"] = [built[key] / smaller[key] for key in ("wall_seconds", "peak_bytes")]
        yield (smaller := built)


def tables(results: Sequence[Json]) -> Iterator[str]:
    if compiles := [result for result in results if "trials" not in result]:
        yield harness.table(
            "Compiling untuned: wall time, and the peak RSS of the command's largest process:",
            ["model", "threads", "kernels", "seconds", "MiB", "growth in time, memory"],
            map(_compile_row, compiles),
        )
    if tunes := [result for result in results if "trials" in result]:
        yield harness.table(
            "Candidates built and measured, over the wall time of the whole command:",
            ["model", "threads", "measured", "failed", "seconds", "measured a second"],
            map(_candidates_row, tunes),
        )


def _compile_row(built: Json) -> list[object]:
    cost = [f"{built['wall_seconds']:.1f}", f"{built['peak_bytes'] / MIB:.0f}"]
    growth = ", ".join(f"{factor:.1f}x" for factor in built.get("growth", ()))
    return [built["model"], built["threads"], built["tasks"], *cost, growth]


def _candidates_row(built: Json) -> list[object]:
    failed = sum(built["failures"].values())
    measured, seconds = built["trials"] - failed, built["wall_seconds"]
    pace = [f"{seconds:.1f}", f"{measured / seconds:.1f}"]
    return [built["model"], built["threads"], measured, failed, *pace]


def main() -> None:
    parts = [*COMPILES, "candidates"]
    options = harness.parser(__file__, __doc__)
    options.add_argument("--only", nargs="+", choices=parts, default=parts)
    options.add_argument("--layers", type=int, default=20, help="of the short chain; default: 20")
    options.add_argument("--budget", type=float, default=120, help="seconds on LeNet; default: 120")
    args = options.parse_args()
    harness.set_up(args.work)
    (args.work / "scaling").mkdir(exist_ok=True)
    results: list[Json] = []
    for threads in args.threads:
        for part in args.only:
            results += measure(part, argparse.Namespace(**vars(args) | {"threads": [threads]}))
            text = harness.save(args, results, tables(results))
    print(text)


if __name__ == "__main__":
    main()
