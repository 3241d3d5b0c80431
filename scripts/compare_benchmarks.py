"""Prints each workload of a drvgpu_benchmarks JSON file as a row: DrvGPU beside its peers.

With --plot FILE it also draws copy rate against size, which needs matplotlib.
"""

import argparse
import json
import math
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from statistics import median

OURS = "DrvGPU"
UNITS = {"GiB": 1 << 30, "MiB": 1 << 20, "KiB": 1 << 10, "B": 1}
FIGURES = ("real_time", "GBps", "cold_ms", "footprint", "hit_rate", "completed")


@dataclass
class Run:
    devices: dict[str, str]
    # Workload, then contender, then figure. Repetitions give their median.
    workloads: dict[str, dict[str, dict[str, float]]]
    errors: list[str]


def load(path: Path) -> Run:
    document = json.loads(path.read_text())
    samples: dict[tuple[str, str, str], list[float]] = defaultdict(list)
    errors = []
    # Interleaved repetitions are written in the order they finished.
    for entry in sorted(document["benchmarks"], key=lambda entry: entry["family_index"]):
        workload, _, contender = entry["name"].split("/iterations:")[0].rpartition("/")
        if entry.get("error_occurred"):
            errors.append(f"{workload}/{contender}: {entry['error_message']}")
        elif entry["run_type"] == "iteration":
            for figure in FIGURES:
                if figure in entry:
                    samples[workload, contender, figure].append(entry[figure])
            if "driver_ns" in entry:  # A copy takes turns with the driver's, in one benchmark.
                share = entry["real_time"] / entry["driver_ns"]
                samples[workload, "driver", "real_time"].append(entry["driver_ns"])
                samples[workload, "driver", "GBps"].append(entry["GBps"] * share)
    workloads: dict[str, dict[str, dict[str, float]]] = defaultdict(lambda: defaultdict(dict))
    for (workload, contender, figure), values in samples.items():
        workloads[workload][contender][figure] = median(values)
    backends = sorted({workload.split("/")[0] for workload in workloads})
    return Run({name: document["context"][name] for name in backends}, workloads, errors)


def format_time(nanoseconds: float) -> str:
    for unit, scale in (("s", 1e9), ("ms", 1e6), ("us", 1e3)):
        if nanoseconds >= scale:
            return f"{nanoseconds / scale:.3g} {unit}"
    return f"{nanoseconds:.3g} ns"


def describe(figure: str, value: float) -> str:
    if figure == "real_time":
        return format_time(value)
    return f"{value:.3f}" if figure in ("footprint", "hit_rate") else f"{value:.3g}"


def compare(figure: str, contenders: dict[str, dict[str, float]]) -> str:
    """One figure of each contender, and how many times better ours is than the best peer's."""
    values = {name: figures[figure] for name, figures in contenders.items() if figure in figures}
    text = ", ".join(f"{name} {describe(figure, value)}" for name, value in values.items())
    peers = [value for name, value in values.items() if not name.startswith(OURS)]
    if not peers or not values.get(OURS):
        return text
    ratio = values[OURS] / max(peers) if figure == "GBps" else min(peers) / values[OURS]
    return f"{ratio:.2f}x | {text}"


def report(run: Run) -> None:
    for backend, device in run.devices.items():
        print(f"{backend}: {device}")
    footprints: dict[str, list[float]] = defaultdict(list)
    for workload, contenders in run.workloads.items():
        present = [f for f in FIGURES if any(f in figures for figures in contenders.values())]
        if "GBps" in present:  # One of the two says it all: time for a short copy, else the rate.
            short = any(figures["real_time"] < 5e4 for figures in contenders.values())
            present.remove("GBps" if short else "real_time")
        for figure in present:
            label = workload if figure == "real_time" else f"{workload} {figure}"
            print(f"{label}: {compare(figure, contenders)}")
        for name, figures in contenders.items():
            if "/replay/" in workload and "footprint" in figures:
                footprints[f"{workload.split('/')[0]} {name}"].append(figures["footprint"])
    for name, values in footprints.items():
        print(f"geometric mean footprint, {name}: {math.prod(values) ** (1 / len(values)):.3f}")
    for error in run.errors:
        print(f"FAILED {error}")


def parse_size(text: str) -> int:
    unit = next(unit for unit in UNITS if text.endswith(unit))
    return int(text.removesuffix(unit)) * UNITS[unit]


def plot(run: Run, path: Path) -> None:
    from matplotlib import pyplot

    backends = [name for name in run.devices if name != "CPU"]
    figure, grid = pyplot.subplots(
        2, len(backends), figsize=(4 * len(backends), 6), sharex=True, sharey=True, squeeze=False
    )
    lines = (
        ("pageable", OURS, "C0-o"),
        ("pageable", "driver", "C1-o"),
        ("pinned", OURS, "C0:"),
        ("pinned", "driver", "C1:"),
    )
    for row, direction in zip(grid, ("up", "down"), strict=True):
        for axes, backend in zip(row, backends, strict=True):
            for memory, contender, style in lines:
                prefix = f"{backend}/copy/{memory}/{direction}/"
                points = [
                    (parse_size(name.removeprefix(prefix)), contenders[contender]["GBps"])
                    for name, contenders in run.workloads.items()
                    if name.startswith(prefix) and contender in contenders
                ]
                sizes, rates = [size for size, _ in points], [rate for _, rate in points]
                axes.plot(sizes, rates, style, markersize=3, label=f"{contender}, {memory}")
            axes.set_xscale("log", base=2)
            axes.set_xlim(1 << 10, 1 << 31)
            axes.set_xticks([1 << 12, 1 << 16, 1 << 20, 1 << 24, 1 << 28])
            axes.set_xticklabels(["4 KiB", "64 KiB", "1 MiB", "16 MiB", "256 MiB"])
            axes.set_title(f"{backend}, {direction}load")
            axes.grid(alpha=0.3)
        row[0].set_ylabel("GB/s")
    grid[0][0].legend()
    figure.suptitle(run.devices[backends[0]])
    figure.tight_layout()
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="the file from --benchmark_out")
    parser.add_argument("--plot", type=Path, metavar="FILE")
    arguments = parser.parse_args()
    run = load(arguments.results)
    report(run)
    if arguments.plot:
        plot(run, arguments.plot)


if __name__ == "__main__":
    main()
