"""Prints each workload of a drvgpu_benchmarks JSON file as a row: DrvGPU beside its peers.

A row opens with how many times better DrvGPU is than the best peer. Each of its other doors follows
on a line of its own, and so does version 0.1, which is no peer.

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
EARLIER = "DrvGPU-0.1"
UNITS = {"GiB": 1 << 30, "MiB": 1 << 20, "KiB": 1 << 10, "B": 1}
TIMES = ("real_time", "first_ns", "slowest_ns", "p99_ns", "cpu_ns")
RANKED = (*TIMES, "GBps", "cold_ms", "footprint", "reserved_MiB")
FIGURES = (*RANKED, "hit_rate", "completed", "holes", "trims", "returned")
# The large and the small form of the workloads that show how a cost grows.
SCALES = (
    ("/streams/1000/", "/streams/10/"),
    ("/holes/500000/", "/holes/5000/"),
    ("/trace/8/", "/trace/1/"),
)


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
            for key, value in entry.items():
                # Contenders that take turns within one benchmark have their name before a colon.
                peer, _, figure = key.rpartition(":")
                if figure in FIGURES:
                    samples[workload, peer or contender, figure].append(value)
    workloads: dict[str, dict[str, dict[str, float]]] = defaultdict(lambda: defaultdict(dict))
    for (workload, contender, figure), values in samples.items():
        workloads[workload][contender][figure] = median(values)
    backends = sorted({workload.split("/")[0] for workload in workloads})
    return Run({name: document["context"][name] for name in backends}, workloads, errors)


def format_time(nanoseconds: float) -> str:
    for unit, scale in (("s", 1e9), ("ms", 1e6), ("us", 1e3)):
        if nanoseconds >= 0.9995 * scale:  # Three digits would round the rest up to 1e+03.
            return f"{nanoseconds / scale:.3g} {unit}"
    return f"{nanoseconds:.3g} ns"


def describe(figure: str, value: float) -> str:
    if figure in TIMES:
        return format_time(value)
    if figure in ("footprint", "hit_rate", "returned"):
        return f"{value:.3f}"
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def format_lead(figure: str, ours: float, others: list[float]) -> str:
    """How many times better ours is than the best of the others, as the opening of a line."""
    if figure not in RANKED or not others or not ours:
        return ""
    ratio = ours / max(others) if figure == "GBps" else min(others) / ours
    return f"{ratio:.2f}x | "


def compare(figure: str, contenders: dict[str, dict[str, float]]) -> str:
    """One figure of each contender. With no peer, the other doors are set against the raw one."""
    values = {name: figures[figure] for name, figures in contenders.items() if figure in figures}
    peers = {name: value for name, value in values.items() if not name.startswith(OURS)}
    row = ({OURS: values[OURS]} if OURS in values else {}) | peers
    if figure not in RANKED:
        row = values
    raw = values.get(OURS, 0)
    listed = ", ".join(f"{name} {describe(figure, value)}" for name, value in row.items())
    lines = [format_lead(figure, raw, list(peers.values())) + listed]
    for name, value in values.items():
        if name in row:
            continue
        if name == EARLIER:
            opening = f"{OURS} against 0.1: {format_lead(figure, raw, [value])}0.1 "
        elif peers or not raw:
            opening = f"{name}: {format_lead(figure, value, list(peers.values()))}"
        else:
            opening = f"{name}: costs {value / raw:.2f}x of {OURS} | "
        lines.append(f"    {opening}{describe(figure, value)}")
    return "\n".join(lines)


def report_growth(run: Run) -> None:
    for workload, contenders in run.workloads.items():
        for large, small in SCALES:
            if large not in f"{workload}/":
                continue
            base = f"{workload}/".replace(large, small).removesuffix("/")
            ratios = [
                f"{name} {contenders[name]['real_time'] / figures['real_time']:.2f}x"
                for name, figures in run.workloads.get(base, {}).items()
                if name in contenders
            ]
            if ratios:
                print(f"time of {workload} over {base}: {', '.join(ratios)}")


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
    report_growth(run)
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
