"""PyTorch's memory snapshots, through the package's command."""

import json
import os
import pickle
import subprocess
import sys

import pytest

MIB = 1 << 20
FRAMES = [
    {"filename": "Allocator.cpp", "line": 0, "name": "malloc"},
    {"filename": "/site/torch/nn/linear.py", "line": 9, "name": "forward"},
    {"filename": '/work/a,"b"\n.py', "line": 7, "name": "step"},
]


def entry(action, address, size, **more):
    return {"action": action, "addr": address * MIB, "size": size * MIB, "stream": 0, **more}


def make_snapshot():
    """It begins with 40 MiB reserved, and blocks of 4 and 6 MiB live."""
    blocks = [
        {"size": 4 * MIB, "requested_size": 4 * MIB, "state": "active_allocated"},
        {"size": 36 * MIB, "state": "inactive"},
    ]
    history = [
        entry("segment_alloc", 100, 60),
        entry("alloc", 100, 10, frames=FRAMES),
        entry("free_requested", 4, 6),
        entry("alloc", 110, 2),
        entry("free_completed", 4, 6),
        {"action": "oom", "size": 1 << 40, "device_free": 0},
        entry("free_completed", 100, 10),
        entry("free_completed", 110, 2),
        entry("segment_free", 100, 60),
    ]
    for time, event in enumerate(history):
        event["time_us"] = 1_700_000_000_000_000 + time
    segment = {"device": 0, "address": 0, "total_size": 40 * MIB, "blocks": blocks}
    return {"segments": [segment], "device_traces": [history]}


@pytest.fixture
def command(tmp_path):
    def run(name, snapshot, *options, status=0):
        data = snapshot if isinstance(snapshot, bytes) else pickle.dumps(snapshot)
        (tmp_path / "s.pickle").write_bytes(data)
        result = subprocess.run(
            [sys.executable, "-m", "drvgpu", name, "s.pickle", "--json", *options],
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert result.returncode == status, result.stderr
        assert "Traceback" not in result.stderr
        return json.loads(result.stdout) if status == 0 else result.stderr

    return run


def test_report_sets_our_pool_beside_pytorchs_from_the_true_start(command, tmp_path):
    result = command("report", make_snapshot())
    assert (result["file"], result["duration_ns"]) == ("s.pickle", 7000)
    assert result["recorded"] == {"allocator": "PyTorch", "peak_reserved_bytes": 100 * MIB}
    assert result["peak_live_bytes"] == 22 * MIB <= result["peak_reserved_bytes"] < 40 * MIB
    held = {row["tag"]: row["bytes"] // MIB for row in result["at_peak"]["tags"]}
    assert held == {"(before the recording)": 10, 'a,"b" .py:7 step': 10, "": 2}
    assert result["never_freed"]["bytes"] == 4 * MIB
    assert [finding["kind"] for finding in result["findings"]] == ["reserved"]
    failed, earlier = result["warnings"]
    assert "2 blocks are from before the recording began, and it frees 1" in earlier
    assert "1 allocations that had failed" in failed
    assert sorted(os.listdir(tmp_path)) == ["s.html", "s.pickle"]


def test_it_says_so_if_the_history_ends_before_the_snapshot(command):
    snapshot = make_snapshot()
    snapshot["device_traces"] = [[entry("alloc", 0, 1), entry("free_completed", 0, 1)]]
    (warning,) = command("report", snapshot)["warnings"]
    assert "left out 1 live blocks" in warning


def test_replay_does_too(command):
    result = command("replay", make_snapshot(), "--backend", "cpu")
    assert result["peak_live_bytes"] == 22 * MIB
    assert result["recorded"]["peak_reserved_bytes"] == 100 * MIB


def test_the_busiest_device_is_read_unless_another_is_named(command):
    snapshot = make_snapshot()
    snapshot["device_traces"] += [[], [entry("alloc", 0, 3)]]
    assert "device 0 of [0, 2]" in command("report", snapshot)["warnings"][-1]
    other = command("report", snapshot, "--recorded-device", "2")
    assert (other["peak_live_bytes"], other["recorded"]) == (3 * MIB, None)
    assert "nothing of device 1" in command("report", snapshot, "--recorded-device=1", status=1)


def test_a_device_that_ran_out_of_memory_leads_the_report(command):
    snapshot = make_snapshot()
    failure = snapshot["device_traces"][0].pop(5) | {"size": 3 * MIB, "frames": FRAMES}
    snapshot["device_traces"].append([entry("alloc", 0, 3), failure])
    result = command("report", snapshot)
    assert result["peak_live_bytes"] == 3 * MIB
    for report in (result, command("report", snapshot, "--recorded-device", "0")):
        assert "device 1 ran out of memory" in report["warnings"][0]
        assert ".py:7 step asked for 3.0 MiB" in report["warnings"][0]


def test_it_needs_no_memfd_create(python, tmp_path):
    (tmp_path / "s.pickle").write_bytes(pickle.dumps(make_snapshot()))
    code = """
        import os
        vars(os).pop("memfd_create", None)
        from drvgpu.__main__ import main
        main()
    """
    result = python(code, "replay", tmp_path / "s.pickle", "--json", "--backend=cpu", quiet=False)
    assert json.loads(result.stdout)["peak_live_bytes"] == 22 * MIB


def test_with_no_history_it_shows_the_blocks_that_were_live(command):
    blocks = [{"size": MIB, "state": "active_allocated"} for _ in range(100)]
    result = command("report", [{"address": 0, "total_size": 4096 * MIB, "blocks": blocks}])
    assert (result["peak_live_bytes"], result["findings"]) == (100 * MIB, [])
    assert "no history" in result["warnings"][0]


def test_a_pickle_that_names_a_class_is_refused_and_not_run(command, tmp_path):
    class Call:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    for named in (Call(), complex, range(3)):
        assert "names the class" in command("report", make_snapshot() | {"x": named}, status=1)
    assert os.listdir(tmp_path) == ["s.pickle"]


def with_entry(event):
    snapshot = make_snapshot()
    snapshot["device_traces"][0].append(event)
    return snapshot


@pytest.mark.parametrize(
    ("snapshot", "words"),
    [
        (pickle.dumps(make_snapshot())[:-40], "cut short"),
        (b"\x80\x02]r\xff\xff\xff\x7f", "damaged"),
        ({"weights": [1.0]}, "'segments' is missing"),
        ({"segments": [], "device_traces": [7]}, "'device_traces' is wrong"),
        (with_entry(entry("alloc", 1, -1)), "'size' is missing or wrong"),
        (with_entry(entry("free_completed", 110, 2)), "entry 10: 0x6e00000 is freed a second time"),
    ],
    ids=["cut", "huge index", "other data", "no list", "negative", "double free"],
)
def test_what_cannot_be_read_is_refused_with_the_cause(command, snapshot, words):
    assert words in command("report", snapshot, status=1)


@pytest.mark.parametrize("settings", ["", "expandable_segments:True"])
def test_a_real_one_begun_mid_run_agrees_with_pytorchs_own_counters(
    need_on_cuda, python, command, tmp_path, settings
):
    need_on_cuda("torch")
    counters = python(
        """
        import sys, torch
        model = torch.nn.Linear(1024, 4096).cuda()
        def step(rows):
            model.zero_grad()
            model(torch.ones(rows, 1024, device="cuda")).sum().backward()
        step(512)
        torch.cuda.memory._record_memory_history(stacks="python")
        torch.cuda.reset_peak_memory_stats()
        step(3000), step(5000), torch.cuda.empty_cache(), step(900)
        torch.cuda.memory._dump_snapshot(sys.argv[1])
        counters = torch.cuda.memory_stats()
        print(counters["requested_bytes.all.peak"], counters["reserved_bytes.all.peak"])
        """,
        tmp_path / "real",
        quiet=False,
        PYTORCH_CUDA_ALLOC_CONF=settings,
    ).stdout.split()
    result = command("report", (tmp_path / "real").read_bytes())
    figures = [result["peak_live_bytes"], result["recorded"]["peak_reserved_bytes"]]
    assert figures == list(map(int, counters))
    assert "from before the recording" in result["warnings"][0]
