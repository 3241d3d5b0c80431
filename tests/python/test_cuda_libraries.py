"""CuPy and Numba on a GPU, and the three libraries together. Each program has its own process."""

RUN = ["-m", "drvgpu", "run"]

# A kernel that takes about 50 ms, and then copies.
SLOW_COPY = '''
        import cupy, numpy, drvgpu
        gpu = drvgpu.open("cuda")
        kernel = cupy.RawKernel("""extern "C" __global__ void slow(int* to, const int* from) {
            for (long long start = clock64(); clock64() - start < 100000000;) {}
            to[threadIdx.x] = from[threadIdx.x]; }""", "slow")
        def slow_copy(to, source): kernel((1,), (256,), (to, source))
        slow_copy(cupy.full(256, 1, "i4"), cupy.zeros(256, "i4"))
        cupy.cuda.Device().synchronize()
'''


def test_cupy_has_device_and_pinned_memory_and_its_own_error(need_on_cuda, python):
    need_on_cuda("cupy")
    python(
        """
        import cupy, cupyx, drvgpu, gc, numpy, pytest
        gpu = drvgpu.open("cuda")
        odd = gpu.empty(1, "u1")
        array, pinned = cupy.arange(1000, dtype="i4"), cupyx.empty_pinned(1000, "i4")
        assert array.data.ptr % 512 == 0 and cupy.empty(0).size == 0
        assert array.get(out=pinned).sum() == 499500
        live = {name: kind["live_bytes"] for name, kind in gpu.statistics()["types"].items()}
        assert (live["Device"], live["Shared"]) == (4097, 4000), live
        assert cupy.asarray(numpy.ones(1 << 22)).sum() == 1 << 22

        gpu.set_budget("64M")
        gc.disable()
        cycle = [cupy.empty(40 << 20, "u1")]
        cycle.append(cycle)
        del cycle
        kept = cupy.empty(40 << 20, "u1")
        with pytest.raises(cupy.cuda.memory.OutOfMemoryError, match="41,943,040"):
            cupy.empty(40 << 20, "u1")
        gpu.set_budget("32M", "pinned")
        with pytest.raises(cupy.cuda.memory.OutOfMemoryError):
            cupyx.empty_pinned(1 << 30, "u1")
        """,
        before=RUN,
    )


def test_cupys_default_pool_answers_as_its_own_does(need_on_cuda, python):
    need_on_cuda("cupy")
    code = """
        import cupy, cupyx, pytest
        pool, pinned = cupy.get_default_memory_pool(), cupy.get_default_pinned_memory_pool()
        def show():
            print(pool.used_bytes(), pool.free_bytes(), pool.total_bytes(), pool.n_free_blocks())

        assert pool.get_limit() == 3 << 30 and cupy.cuda.get_allocator() == pool.malloc
        small, large = cupy.empty(100, "u1"), cupy.empty(2 << 30, "u1")
        show()
        with pytest.raises(cupy.cuda.memory.OutOfMemoryError) as failure:
            cupy.empty_like(large)
        print(failure.value)
        del large, failure
        show()
        pool.free_all_blocks()
        show()
        pool.set_limit(fraction=0.5)
        print(pool.get_limit(), len(cupy.empty(4 << 30, "u1")))
        pool.free_all_blocks()
        for wrong in ({"size": -1}, {"fraction": 2}, {"size": 1, "fraction": 0.5}):
            with pytest.raises(ValueError):
                pool.set_limit(**wrong)

        class Hook(cupy.cuda.MemoryHook):
            name = "test"
        def hear(event):
            def note(self, **facts):
                for key in facts.keys() & {"mem_ptr", "pmem_id"}:
                    facts[key] = bool(facts[key])
                print(event, sorted(facts.items()))
            return note
        for stage in ("alloc", "malloc", "free"):
            for event in (f"{stage}_preprocess", f"{stage}_postprocess"):
                setattr(Hook, event, hear(event))
        with Hook():
            for _ in range(2):
                cupy.empty(1000, "u1")
            del small

        cupyx.empty_pinned(1000)
        print(pinned.n_free_blocks(), pinned.free_all_blocks(), pinned.n_free_blocks())
    """
    native, ours = (python(code, before=w, CUPY_GPU_MEMORY_LIMIT=str(3 << 30)) for w in ([], RUN))
    assert ours.stdout.splitlines() == native.stdout.splitlines()


def test_cupy_gives_memory_back_and_pytorchs_fraction_does_not_limit_it(need_on_cuda, python):
    need_on_cuda("cupy", "torch")
    python(
        """
        import cupy, drvgpu, torch
        gpu = drvgpu.open("cuda")
        torch.cuda.set_per_process_memory_fraction(0.001)
        tensor, array = torch.ones(1 << 20, device="cuda"), cupy.ones(1 << 30, "u1")
        assert (tensor + 1).sum() == 2 << 20 and array[-1] == 1
        del array
        cupy.get_default_memory_pool().free_all_blocks()
        assert gpu.statistics()["types"]["Device"]["reserved_bytes"] < 256 << 20

        for _ in range(200):
            with cupy.cuda.Stream(non_blocking=True):
                cupy.ones(gpu.total_memory // 200, "u1")
        for _ in range(200):
            with cupy.cuda.Stream(non_blocking=True) as stream:
                stream.begin_capture()
                cupy.ones(gpu.total_memory // 200, "u1")
                stream.end_capture().launch()
                stream.synchronize()
        assert gpu.statistics()["peak_reserved_bytes"] < gpu.total_memory / 4

        cupy.get_default_memory_pool().free_all_blocks()
        gpu.reset_statistics()
        for _ in range(3000):
            with cupy.cuda.Stream(non_blocking=True):
                cupy.ones(8)
        assert gpu.statistics()["peak_reserved_bytes"] < 1 << 30
        """,
        before=RUN,
    )


def test_an_array_outlives_the_kernels_of_a_library_that_took_it(need_on_cuda, python):
    need_on_cuda("cupy")
    python(
        SLOW_COPY
        + """
        import pytest
        copy = cupy.zeros(256, "i4")
        cupy.cuda.Device().synchronize()
        for stream in (None, gpu.stream()):
            for take in (cupy.asarray, cupy.from_dlpack):
                array = gpu.array(numpy.full(256, 2, "i4"), stream=stream)
                with cupy.cuda.Stream(non_blocking=True) as side:
                    slow_copy(copy, take(array))
                    take(array)
                    assert not side.done
                del array
                later = [gpu.array(numpy.full(256, 100, "i4"), stream=stream) for _ in range(4)]
                gpu.synchronize()
                assert (copy.get() == 2).all()
        with pytest.raises(TypeError, match="bfloat16"):
            cupy.asarray(gpu.array([1], drvgpu.bfloat16))
        """
    )


def test_dropping_a_pool_or_a_wrapped_array_lets_a_streams_callback_run(need_on_cuda, python):
    need_on_cuda("cupy")
    python(
        SLOW_COPY
        + """
        copy, called, pool = cupy.zeros(256, "i4"), [], gpu.pool()
        pool.empty(1).pointer()
        held = [pool, gpu.from_dlpack(copy)]
        held[1].pointer()
        del pool
        with cupy.cuda.Stream(non_blocking=True) as side:
            while held:
                slow_copy(copy, copy)
                side.launch_host_func(called.append, None)
                held.pop()
                side.synchronize()
        assert len(called) == 2
        """
    )


def test_cupy_follows_its_current_stream_which_may_go_first(need_on_cuda, python):
    need_on_cuda("cupy")
    python(
        SLOW_COPY
        + """
        copy = cupy.zeros(256, "i4")
        cupy.cuda.Device().synchronize()
        gpu.set_budget(gpu.statistics()["types"]["Device"]["reserved_bytes"] + (8 << 20))
        for goes_first in (False, True):
            stream = cupy.cuda.Stream(non_blocking=True)
            with stream:
                source = cupy.full(2 << 20, 7, "i4")
                slow_copy(copy, source)
            if goes_first:
                del stream
            address = source.data.ptr
            del source
            with cupy.cuda.Stream(non_blocking=True):
                later = cupy.full(2 << 20, 9, "i4")
            cupy.cuda.Device().synchronize()
            assert later.data.ptr == address and (copy.get() == 7).all()
            del later

        gpu.set_budget("1G")
        with cupy.cuda.Stream(non_blocking=True) as stream:
            result = (copy + 1) * 2
            stream.begin_capture()
            result = (copy + 1) * 2
            graph = stream.end_capture()
            others = [cupy.zeros(256, "i4") for _ in range(8)]
            graph.launch()
            assert (result.get() == 16).all() and not any(other.get().any() for other in others)
        """,
        before=RUN,
    )


def test_an_array_is_ordered_for_the_stream_that_takes_it(need_on_cuda, python):
    need_on_cuda("cupy", "torch")
    python(
        SLOW_COPY
        + """
        import torch
        sevens, copy = cupy.full(256, 7, "i4"), cupy.zeros(256, "i4")
        for take in (cupy.from_dlpack, cupy.asarray):
            own = cupy.cuda.Stream(non_blocking=True)
            stream = gpu.borrow_stream(own)
            array = gpu.zeros(256, "i4", stream=stream)
            cupy.cuda.Device().synchronize()
            with own:
                slow_copy(numpy.uint64(array.pointer(stream)), sevens)
            with cupy.cuda.Stream(non_blocking=True):
                taken = take(array)
                assert taken.data.ptr == array.pointer(stream) and (taken.get() == 7).all()

        with cupy.cuda.Stream(non_blocking=True):
            slow_copy(copy, cupy.from_dlpack(gpu.array(numpy.full(256, 5, "i4"))))
        later = [gpu.zeros(256, "i4") for _ in range(8)]
        gpu.synchronize()
        assert (copy.get() == 5).all()

        for memory, place in (("device", "cuda"), ("unified", "cuda"), ("pinned", "cpu")):
            bits = numpy.array([0x3FC0], "u2").view(drvgpu.bfloat16)
            array = gpu.array(bits, memory=memory)
            tensor = torch.from_dlpack(array)
            assert (tensor.item(), tensor.dtype, tensor.device.type) == (1.5, torch.bfloat16, place)
            assert tensor.data_ptr() == array.pointer()
        assert torch.as_tensor(gpu.array([1, 2]), device="cuda").tolist() == [1, 2]
        assert gpu.from_dlpack(torch.arange(3, device="cuda")).numpy().tolist() == [0, 1, 2]

        import ctypes, threading
        class Producer:  # As PyTorch is, on any device but the first.
            tensor, context = gpu.zeros(1), ctypes.c_void_p()
            __dlpack_device__ = tensor.__dlpack_device__
            def __dlpack__(self, **options):
                ctypes.CDLL("libcuda.so.1").cuCtxGetCurrent(ctypes.byref(self.context))
                return self.tensor.__dlpack__(**options)
        (fresh := threading.Thread(target=gpu.from_dlpack, args=[Producer()])).start()
        fresh.join()
        assert Producer.context.value
        """
    )


def test_pytorch_takes_loaded_weights_without_a_copy(need_on_cuda, python, tmp_path):
    need_on_cuda("torch", "safetensors")
    python(
        """
        import sys, drvgpu, safetensors.torch, torch
        kinds = (torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2, torch.int64)
        saved = {str(kind): (torch.rand(33, 5) * 9).to(kind) for kind in kinds}
        safetensors.torch.save_file(saved, sys.argv[1])
        for name, array in drvgpu.load_safetensors(sys.argv[1]).items():
            tensor = torch.from_dlpack(array)
            assert (tensor.dtype, tensor.data_ptr()) == (saved[name].dtype, array.pointer())
            assert torch.equal(tensor.cpu().float(), saved[name].float())
        """,
        tmp_path / "m.safetensors",
    )


def test_numba_has_the_pool_on_every_stream_and_its_own_error(need_on_cuda, python):
    need_on_cuda("numba")
    python(
        """
        import numpy, pytest
        numpy.row_stack = numpy.vstack  # Some releases of Numba need this, and NumPy 2.5 lacks it.
        from numba import cuda
        import drvgpu
        gpu = drvgpu.open("cuda")

        @cuda.jit
        def slow_copy(to, source):
            for _ in range(100):
                cuda.nanosleep(500_000)
            to[cuda.grid(1)] = source[cuda.grid(1)]

        copy = cuda.to_device(numpy.zeros(256, "i4"))
        assert gpu.statistics()["live_bytes"] == 1024
        slow_copy[1, 256](copy, copy)
        gpu.set_budget(gpu.statistics()["reserved_bytes"] + (8 << 20))
        first, second = cuda.stream(), cuda.stream()
        source = cuda.to_device(numpy.full(2 << 20, 7, "i4"))[256:]
        slow_copy[1, 256, first](copy, source)
        del source
        later = cuda.to_device(numpy.full(2 << 20, 9, "i4"), stream=second)
        cuda.synchronize()
        assert (copy.copy_to_host() == 7).all()

        with pytest.raises(cuda.cudadrv.driver.CudaAPIError, match="OUT_OF_MEMORY") as failure:
            cuda.device_array(1 << 30)
        assert int(failure.value.code) == 2
        with pytest.raises(drvgpu.UnsupportedError, match="DRVGPU_VIRTUAL_MEMORY"):
            later.get_ipc_handle()
        driver = cuda.cudadrv.driver
        small = cuda.to_device(numpy.ones(10, "i4"))
        assert driver.device_memory_size(small) == driver.device_memory_size(small[2:]) == 40
        by_hand = driver.Context(driver.binding.CUdevice(0), cuda.current_context().handle)
        by_hand.prepare_for_use()
        assert by_hand.memalloc(8).size == 8
        with cuda.defer_cleanup():
            assert cuda.pinned_array(3).size == 3 and cuda.device_array(0).size == 0
        assert cuda.current_context().get_memory_info().total == gpu.total_memory
        drvgpu.numba.install()
        del copy, later, first, second, by_hand
        cuda.close()
        """,
        before=RUN,
        quiet=False,
    )
    python(
        """
        import drvgpu, pytest
        from numba import cuda
        cuda.device_array(1)
        with pytest.raises(RuntimeError, match="before"):
            drvgpu.numba.install()
        """,
        quiet=False,
    )


def test_each_library_fills_most_of_the_card_in_turn(need_on_cuda, python):
    need_on_cuda("torch", "cupy", "numba")
    python(
        """
        import cupy, torch
        from numba import cuda
        piece = torch.cuda.mem_get_info()[1] * 6 // 1000
        for _ in range(2):
            tensors = [torch.ones(piece, dtype=torch.uint8, device="cuda") for _ in range(100)]
            del tensors
            arrays = [cupy.ones(piece, "u1") for _ in range(100)]
            assert arrays[-1][-1] == 1
            del arrays
            arrays = [cuda.device_array(piece, "u1") for _ in range(100)]
            del arrays
        """,
        before=RUN,
        quiet=False,
    )
