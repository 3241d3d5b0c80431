"""The first name of drvgpu.torch."""

from drvgpu.torch import install
from drvgpu.torch._hooks import PLUGIN, statistics

__all__ = ["PLUGIN", "install", "statistics"]
