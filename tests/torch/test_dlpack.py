"""DLPack between C++ and PyTorch, both ways. Exits with 77 without PyTorch on CUDA."""

import ctypes
import os
import sys
import unittest

try:
    import torch
except ModuleNotFoundError as error:
    print(f"skipped: {error}")
    sys.exit(77 if error.name == "torch" else 1)


class DlPack(unittest.TestCase):
    def test_a_tensor_goes_to_pytorch_and_back_at_the_same_address(self):
        pointer, python = ctypes.c_void_p, ctypes.pythonapi
        bridge = ctypes.CDLL(os.environ["BRIDGE"])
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
    unittest.main()
