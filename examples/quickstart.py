import numpy as np

import drvgpu

gpu = drvgpu.open("auto", 0)
array = gpu.array(np.full(1 << 24, 42, np.float32))  # pooled, and copied by several threads
print(array.numpy(), gpu.statistics()["live_bytes"])
