"""Rules that hold for any input."""

import contextlib
import io
import json
import pickle

import ml_dtypes
import numpy as np
import pytest
import safetensors
from hypothesis import assume, example, given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import drvgpu
from drvgpu import _snapshot

ADDED = [np.dtype(getattr(ml_dtypes, name)) for name in ("bfloat16", "float8_e5m2", "int4")]
SCALARS = (
    hnp.scalar_dtypes()
    | hnp.byte_string_dtypes(max_len=3)
    | hnp.unicode_string_dtypes(max_len=3)
    | st.sampled_from([*ADDED, ADDED[0].newbyteorder(), np.dtype("g"), np.dtype("V3")])
)
RECORDS = st.builds(
    lambda fields, aligned: np.dtype(
        [(f"f{i}", *field) for i, field in enumerate(fields)], aligned
    ),
    st.lists(st.tuples(SCALARS, st.sampled_from([(), (2,)])), min_size=1, max_size=3),
    st.booleans(),
)


class Metres(np.ndarray):
    pass


@st.composite
def arrays(draw):
    """Any bits of any type, in any layout."""
    dtype = draw(SCALARS | RECORDS)
    shape = draw(hnp.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=4))
    size = int(np.prod(shape)) * dtype.itemsize
    offset = draw(st.sampled_from([0, 1]))
    bits = bytearray(np.random.default_rng(draw(st.integers(0, 9))).bytes(offset + size))
    array = np.ndarray(shape, dtype, bits, offset).transpose(
        draw(st.permutations(range(len(shape))))
    )
    steps = [slice(None, None, draw(st.sampled_from([1, 1, 2, -1]))) for _ in shape]
    array = array[(*steps, ...)]
    return np.broadcast_to(array, (2, *array.shape)) if draw(st.booleans()) else array


def assert_same(result, source):
    assert (result.dtype, result.shape) == (source.dtype, source.shape)
    if source.dtype.names:  # The padding between fields is no value.
        for name in source.dtype.names:
            assert_same(result[name], source[name])
    else:
        assert result.tobytes() == source.tobytes()


@given(source=arrays(), memory=st.sampled_from(["device", "host", "shared"]))
def test_any_array_goes_in_and_comes_out_the_same_or_is_refused(gpu, source, memory):
    copied = gpu.empty(source.shape, source.dtype, memory)
    copied.copy_from(source)
    entered = [copied, gpu.array(source, memory=memory), gpu.array(copied, source.dtype, memory)]
    with contextlib.suppress(BufferError):
        entered.append(gpu.from_dlpack(source))
    for array in entered:
        for way in (drvgpu.Array.numpy, np.asarray, np.array):
            assert_same(way(array), source)
        try:
            taken = gpu.from_dlpack(array)
        except BufferError as error:
            assert str(source.dtype) in str(error)
        else:
            assert_same(taken.numpy(), source)


@given(source=arrays(), kind=st.sampled_from([Metres, np.ma.MaskedArray, np.matrix, np.recarray]))
@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_a_subclass_that_means_more_than_its_values_is_refused_by_name(cpu, source, kind):
    assume(kind is not np.matrix or source.ndim == 2)
    assume(kind is not np.ma.MaskedArray or source.dtype.kind in "iufc")
    special = source.view(kind)
    if kind is np.recarray:
        assert_same(cpu.array(special).numpy(), source)
        return
    for way in (cpu.array, cpu.from_dlpack, cpu.empty(source.shape, source.dtype).copy_from):
        with pytest.raises(TypeError, match=kind.__name__):
            way(special)


PLAIN_DATA = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3)
    | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=4,
) | st.sampled_from([0, 1, 4, 8, 1 << 63, 1 << 64, "U8", "oom", "alloc", "free_completed"])


def list_places(tree):
    keys = tree if isinstance(tree, dict) else range(len(tree)) if isinstance(tree, list) else ()
    for key in keys:
        yield tree, key
        yield from list_places(tree[key])


@st.composite
def damaged(draw, make, write):
    """Some values are replaced or dropped, and then perhaps some bytes of the file."""
    tree = make()
    for _ in range(draw(st.integers(0, 2))):
        holder, key = draw(st.sampled_from(list(list_places(tree))))
        if draw(st.booleans()) or holder is tree:
            holder[key] = draw(PLAIN_DATA)
        else:
            del holder[key]
    data = write(tree)
    if draw(st.booleans()):
        at = draw(st.integers(0, len(data)))
        data = data[:at] + draw(st.binary(max_size=3)) + data[at + draw(st.integers(0, 3)) :]
    return data


def make_header():
    return {
        "__metadata__": {"format": "pt"},
        "a": {"dtype": "U8", "shape": [2, 2], "data_offsets": [0, 4]},
        "b": {"dtype": "F32", "shape": [1], "data_offsets": [4, 8]},
    }


def write_safetensors(header):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + bytes(range(8))


@given(data=damaged(make_header, write_safetensors))
@example(data=write_safetensors(make_header()))
def test_a_damaged_safetensors_file_is_read_as_by_its_own_library_or_refused(cpu, tmp_path, data):
    path = tmp_path / "m"
    path.write_bytes(data)
    try:
        theirs = {
            n: (tuple(t["shape"]), bytes(t["data"])) for n, t in safetensors.deserialize(data)
        }
    except safetensors.SafetensorError:
        theirs = None
    try:
        ours = drvgpu.load_safetensors(path, cpu)
    except ValueError as error:
        assert theirs is None and f"cannot load {str(path)!r} as safetensors: " in str(error)
    else:
        read = {name: (array.shape, array.numpy().tobytes()) for name, array in ours.items()}
        start = 8 + int.from_bytes(data[:8], "little")
        assert sum(array.nbytes for array in ours.values()) == len(data) - start
        assert theirs in (None, read)


def make_snapshot():
    frames = [{"filename": "a.py", "line": 1, "name": "f"}]
    actions = ("segment_alloc", "alloc", "oom", "free_requested", "free_completed")
    events = [
        {"action": action, "addr": 8, "size": 4, "time_us": 1, "pool_id": [0, 1], "frames": frames}
        for action in actions
    ]
    block = {"size": 4, "requested_size": 3, "state": "active_allocated", "frames": frames}
    segment = {"device": 0, "address": 0, "total_size": 16, "stream": 0, "blocks": [block]}
    return {"segments": [segment], "device_traces": [events, []]}


@given(data=damaged(make_snapshot, pickle.dumps))
@example(data=pickle.dumps(make_snapshot()))
def test_a_damaged_snapshot_is_read_or_refused(tmp_path, data):
    (tmp_path / "s").write_bytes(data)
    output = io.StringIO()
    try:
        _snapshot.write_trace(str(tmp_path / "s"), None, output)
    except _snapshot.SnapshotError as error:
        assert str(error)
    else:
        rows = [line for line in output.getvalue().splitlines() if not line.startswith("#")]
        assert rows[0].startswith("op,") and all(
            r.startswith(("alloc,", "free,")) for r in rows[1:]
        )
