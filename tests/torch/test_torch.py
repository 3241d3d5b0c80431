"""PyTorch on the allocator plug-in, and DLPack both ways. Exits with 77 without PyTorch on CUDA."""

import ctypes
import sys
import unittest
from pathlib import Path

try:
    import drvgpu_torch
    import torch
except ModuleNotFoundError as error:
    print(f"skipped: {error}")
    sys.exit(77 if error.name == "torch" else 1)


def live_bytes():
    return drvgpu_torch.statistics()["total"]["live_bytes"]


class Plugin(unittest.TestCase):
    def test_tensors_are_counted_and_empty_cache_trims(self):
        before = live_bytes()
        tensor = torch.ones(1 << 24, device="cuda")
        self.assertEqual(live_bytes() - before, 1 << 26)
        self.assertEqual(torch.empty(0, device="cuda").numel(), 0)
        del tensor
        torch.cuda.empty_cache()
        self.assertLess(drvgpu_torch.statistics()["total"]["reserved_bytes"], 1 << 26)

    def test_record_stream_keeps_a_block_from_early_reuse(self):
        side = torch.cuda.Stream()
        for _ in range(2):  # The first turn loads the kernels, which waits for the device.
            source = torch.ones(1 << 20, device="cuda")
            copy = torch.empty_like(source)
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                torch.cuda._sleep(200_000_000)
                copy.copy_(source)
            source.record_stream(side)
            del source
            later = [torch.full((1 << 20,), 2.0, device="cuda") for _ in range(4)]
            torch.cuda.synchronize()
            self.assertEqual((copy.max().item(), later[0].min().item()), (1, 2))

    def test_a_graph_allocates_and_no_other_tensor_gets_its_memory(self):
        source = torch.zeros(1 << 20, device="cuda")
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = source
            for _ in range(10):
                result = result + 1
        others = [torch.zeros_like(source) for _ in range(4)]
        source.fill_(5)
        graph.replay()
        self.assertEqual(result.min().item(), 15)
        self.assertEqual([other.max().item() for other in others], [0] * 4)

    def test_exhaustion_is_an_exception_with_our_message(self):
        with self.assertRaisesRegex((RuntimeError, MemoryError), "out of memory.*budget"):
            torch.empty(1 << 42, device="cuda")
        self.assertEqual(torch.ones(4, device="cuda").sum().item(), 4)


class DlPack(unittest.TestCase):
    def test_a_tensor_goes_to_pytorch_and_back_at_the_same_address(self):
        pointer, python = ctypes.c_void_p, ctypes.pythonapi
        bridge = ctypes.CDLL(str(Path(drvgpu_torch.PLUGIN).with_name("libdrvgpu_dlpack_bridge.so")))
        bridge.Export.restype = python.PyCapsule_GetPointer.restype = pointer
        bridge.ImportAndSum.restype = ctypes.c_float
        python.PyCapsule_New.restype = ctypes.py_object
        name, used_name = b"dltensor", b"used_dltensor"

        out, back = pointer(), pointer()
        stream = pointer(torch.cuda.current_stream().cuda_stream)
        exported = pointer(bridge.Export(stream, ctypes.byref(out)))
        tensor = torch.from_dlpack(python.PyCapsule_New(exported, name, None))
        self.assertEqual(tensor.data_ptr(), out.value)
        self.assertEqual(tensor[1].tolist(), [1, 4, 7, 10])

        capsule = ctypes.py_object(torch.utils.dlpack.to_dlpack(tensor.mul_(2)))
        del tensor
        self.assertEqual(bridge.CountLiveBuffers(), 1)
        returned = pointer(python.PyCapsule_GetPointer(capsule, name))
        python.PyCapsule_SetName(capsule, used_name)
        self.assertEqual(bridge.ImportAndSum(returned, ctypes.byref(back)), 132)
        self.assertEqual(back.value, out.value)
        self.assertEqual(bridge.CountLiveBuffers(), 0)


if __name__ == "__main__":
    if not torch.cuda.is_available():
        print("skipped: PyTorch has no CUDA device")
        sys.exit(77)
    drvgpu_torch.install()
    unittest.main()
