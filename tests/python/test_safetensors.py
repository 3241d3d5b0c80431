import json
import os
import threading

import numpy as np
import pytest
import safetensors.numpy

import drvgpu


def pack(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def entry(**changes):
    return {"dtype": "U8", "shape": [4], "data_offsets": [0, 4]} | changes


def test_it_reads_what_the_safetensors_library_writes(gpu, tmp_path):
    random = np.random.default_rng(0)
    tensors = {kind: random.integers(0, 99, (3, 7)).astype(kind) for kind in "?bBhHiIlLefd"}
    tensors |= {"größe": random.random(1 << 20), "scalar": np.array(1.5), "none": np.ones((0, 2))}
    path = tmp_path / os.fsdecode(b"caf\xe9.safetensors")
    path.write_bytes(safetensors.numpy.save(tensors, {"format": "np"}))
    loaded = drvgpu.load_safetensors(path, gpu)
    assert loaded.keys() == tensors.keys()
    for name, array in loaded.items():
        assert array.memory == "device"
        np.testing.assert_array_equal(array.numpy(), tensors[name], strict=True)


def test_types_that_numpy_lacks_keep_their_bits_and_may_go_to_a_pool(cpu, tmp_path):
    header = {"a": entry(dtype="BF16", shape=[2]), "b": entry(dtype="F8_E4M3", data_offsets=[4, 8])}
    (tmp_path / "m").write_bytes(pack(header, bytes(range(8))))
    pool = cpu.pool()
    loaded = drvgpu.load_safetensors(str(tmp_path / "m"), pool)
    assert (loaded["a"].dtype, loaded["b"].dtype) == (drvgpu.bfloat16, drvgpu.float8_e4m3fn)
    assert loaded["a"].numpy().tobytes() + loaded["b"].numpy().tobytes() == bytes(range(8))
    assert pool.statistics()["live_bytes"] == 8


def test_a_device_may_be_named(tmp_path):
    (tmp_path / "m").write_bytes(pack({"a": entry(dtype="F8_E5M2FNUZ")}, b"1234"))
    array = drvgpu.load_safetensors(tmp_path / "m", "cpu:0")["a"]
    assert (array.device.backend, array.dtype) == ("cpu", drvgpu.float8_e5m2fnuz)
    assert drvgpu.load_safetensors(tmp_path / "m", 0)["a"].device is drvgpu.open("auto", 0)
    for wrong in (None, 1.5, "cuda:first"):
        with pytest.raises(ValueError, match=str(wrong)):
            drvgpu.load_safetensors(tmp_path / "m", wrong)


def test_a_file_that_is_replaced_meanwhile_gives_one_version_whole(cpu, tmp_path):
    versions = [
        pack({"a": entry(), "__metadata__": {"pad": " " * v}}, bytes([v] * 4)) for v in (9, 2)
    ]
    (tmp_path / "m").write_bytes(versions[0])
    done = threading.Event()

    def replace():
        while not done.is_set():
            versions.reverse()
            (tmp_path / "next").write_bytes(versions[0])
            (tmp_path / "next").replace(tmp_path / "m")

    writer = threading.Thread(target=replace)
    writer.start()
    try:
        loads = [drvgpu.load_safetensors(tmp_path / "m", cpu)["a"].numpy() for _ in range(1000)]
    finally:
        done.set()
        writer.join()
    assert {values.tobytes() for values in loads} <= {bytes([9] * 4), bytes([2] * 4)}


def test_a_file_that_is_written_to_meanwhile_is_refused(cpu, tmp_path):
    class Index:  # It is asked between the header and the data.
        def __index__(self):
            (tmp_path / "m").write_bytes(pack({"b": entry()}, b"56789"))
            return 0

    (tmp_path / "m").write_bytes(pack({"a": entry()}, b"1234"))
    with pytest.raises(ValueError, match="written to"):
        drvgpu.load_safetensors(tmp_path / "m", Index())


def test_a_file_with_no_tensors_is_fine(tmp_path):
    (tmp_path / "m").write_bytes(pack(b"{}    "))
    assert drvgpu.load_safetensors(tmp_path / "m") == {}


DAMAGED = {
    "empty": (b"", "0 bytes"),
    "huge header": (b"\xff" * 16, "a header of"),
    "LFS": (b"version https://git-lfs.github.com/spec/v1\r\nsize 5\r\n", "Git LFS pointer"),
    "a page": (b"\xef\xbb\xbf\n<!DOCTYPE html>", "web page"),
    "torch.save": (b"PK\x03\x04\0\0\x08\x08\0\0", "torch.save"),
    "cut header": (pack({"a": entry()})[:20], "a header of"),
    "not JSON": (pack(b"{oops"), "not JSON"),
    "not UTF-8": (pack(b'{"\xff": 1}'), "not JSON"),
    "too deep": (pack(b"[" * 200_000), "not JSON"),
    "a list": (pack([]), "not a JSON object"),
    "a name twice": (pack(b'{"a": 1, "a": 2}'), "twice"),
    "no fields": (pack({"a": 3}), "needs a shape"),
    "a fraction": (pack({"a": entry(shape=[4.0])}, b"1234"), "needs a shape"),
    "negative": (pack({"a": entry(shape=[-2, -2])}, b"1234"), "negative"),
    "vast": (pack({"a": entry(shape=[1 << 62, 8])}, b"1234"), "too large"),
    "unknown type": (pack({"a": entry(dtype=["U8"])}, b"1234"), "dtype"),
    "wrong size": (pack({"a": entry(dtype="F32")}, b"1234"), "do not fit"),
    "before the data": (pack({"a": entry(data_offsets=[-4, 0])}), "overlap"),
    "overlap": (pack({"a": entry(), "b": entry()}, b"1234"), "overlap"),
    "cut data": (pack({"a": entry()}, b"123"), "should have"),
    "trailing bytes": (pack({"a": entry()}, b"12345"), "should have"),
}


@pytest.mark.parametrize("name", DAMAGED)
def test_a_damaged_file_is_named_and_nothing_is_allocated(cpu, tmp_path, name):
    content, words = DAMAGED[name]
    (tmp_path / "bad.safetensors").write_bytes(content)
    with pytest.raises(ValueError, match=rf"bad\.safetensors.*{words}"):
        drvgpu.load_safetensors(tmp_path / "bad.safetensors", cpu)
    assert cpu.statistics()["total_count"] == 0


def test_what_is_no_file_is_refused_at_once(cpu, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ValueError, match="regular file"):
        drvgpu.load_safetensors(tmp_path / "pipe", cpu)
    with pytest.raises(FileNotFoundError):
        drvgpu.load_safetensors(tmp_path / "absent", cpu)
