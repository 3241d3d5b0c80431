"""Usage: random_streams.py torch|cupy SEEDS. Prints what each program read, and had written.

An array that another stream reads is safe to drop if that stream is recorded for it, or if its own
stream waits for the reader before it next allocates. The programs put that wait off as long as
they may.
"""

import json
import random
import sys

SIZES = (64, 50_000, 1 << 20, 6 << 20)
STEPS = 150


class Torch:
    can_record = True

    def __init__(self):
        import torch

        self.library, self.on, self.empty_cache = torch, torch.cuda.stream, torch.cuda.empty_cache
        self.synchronize = torch.cuda.synchronize

    def make_streams(self):
        return [self.library.cuda.default_stream(), *(self.library.cuda.Stream() for _ in range(3))]

    def full(self, size, value):
        return self.library.full((size,), value, dtype=self.library.int32, device="cuda")

    def stall(self):
        self.library.cuda._sleep(8_000_000)

    def record(self, stream):
        return stream.record_event()

    def capture(self, array):
        graph = self.library.cuda.CUDAGraph()
        with self.library.cuda.graph(graph):
            array.copy_(array + 1)
        return graph.replay


class CuPy:
    can_record = False

    def __init__(self):
        import cupy

        self.library, self.synchronize = cupy, cupy.cuda.runtime.deviceSynchronize
        self.empty_cache = cupy.get_default_memory_pool().free_all_blocks
        loop = "for (long long start = clock64(); clock64() - start < 8000000;) {}"
        self.slow = cupy.RawKernel(f'extern "C" __global__ void slow() {{ {loop} }}', "slow")

    def make_streams(self):
        cuda = self.library.cuda
        return [cuda.Stream.null, *(cuda.Stream(non_blocking=True) for _ in range(3))]

    def on(self, stream):
        return stream

    def full(self, size, value):
        return self.library.full(size, value, "i4")

    def stall(self):
        self.slow((1,), (1,), ())

    def record(self, stream):
        return stream.record()

    def capture(self, array):
        with self.library.cuda.Stream(non_blocking=True) as stream:
            stream.begin_capture()
            array += 1
            return stream.end_capture().launch


class Program:
    def __init__(self, api, seed):
        self.api, self.random, self.streams = api, random.Random(seed), api.make_streams()
        self.read, self.written = api.full(2 * STEPS, 0), []
        self.counter, self.count = api.full(1000, 0), 0
        self.counter += 0  # CuPy cannot compile a kernel in a capture.
        api.synchronize()
        self.replay = api.capture(self.counter)
        self.live = []
        # For each stream, the events that it must wait for before it allocates.
        self.owed = [[] for _ in self.streams]

    def pick(self):
        """The place of a live array, more often a young one."""
        return -1 - self.random.randrange(len(self.live)) // 2

    def allocate(self, own=None, size=None):
        own = self.random.randrange(4) if own is None else own
        value = self.random.randrange(1, 1 << 30)
        while self.owed[own]:
            self.streams[own].wait_event(self.owed[own].pop())
        with self.api.on(self.streams[own]):
            array = self.api.full(size or self.random.choice(SIZES), value)
        self.live.append((array, value, own, self.api.record(self.streams[own]), []))

    def copy_ends(self, array, value):
        at = len(self.written)
        self.read[at : at + 2] = array[:: len(array) - 1]
        self.written += [value, value]

    def use(self, place=None, reader=None):
        array, value, _, filled, readers = self.live[place or self.pick()]
        stream = self.streams[self.random.randrange(4) if reader is None else reader]
        stream.wait_event(filled)
        with self.api.on(stream):
            self.api.stall()
            self.copy_ends(array, value)
        if self.api.can_record and self.random.random() < 0.3:
            array.record_stream(stream)
        else:
            readers.append(self.api.record(stream))

    def drop(self, place=None):
        _, _, own, _, readers = self.live.pop(place or self.pick())
        self.owed[own] += readers

    def tempt(self):
        """One stream is idle and has dropped a block that a second reads, and a third has none."""
        own, reader, third = self.random.sample(range(4), 3)
        size = self.random.choice(SIZES)
        self.api.synchronize()
        self.api.empty_cache()
        self.allocate(own, size)
        self.streams[own].synchronize()
        self.use(-1, reader)
        self.drop(-1)
        self.allocate(third, size)

    def run_graph(self):
        with self.api.on(self.streams[1]):
            self.replay()
            self.count += 1
            self.copy_ends(self.counter, self.count)

    def run(self):
        steps = {self.allocate: 10, self.use: 10, self.drop: 10, self.run_graph: 1}
        steps |= {self.api.empty_cache: 0.3, self.api.synchronize: 1, self.tempt: 1.5}
        for _ in range(STEPS):
            (step,) = self.random.choices(list(steps), list(steps.values()))
            (step if self.live else self.allocate)()
        self.api.synchronize()
        return self.read[: len(self.written)].tolist(), self.written


if __name__ == "__main__":
    library = {"torch": Torch, "cupy": CuPy}[sys.argv[1]]()
    print(json.dumps([Program(library, seed).run() for seed in range(int(sys.argv[2]))]))
