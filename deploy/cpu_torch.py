"""`cpu_torch.py PREFIX [EXTRA...]` installs Python and PyTorch's CPU build from conda-forge, for the image.

PyPI has only the CUDA build, which with its libraries takes over 5 GB.
"""

import asyncio
import sys

from rattler import VirtualPackage, install, solve

# The generic build uses OpenBLAS. MKL would add 600 MB, and has no build for ARM.
PACKAGES = ["python 3.12.*", "pip", "pytorch * cpu_generic*", "libblas * *openblas"]


async def main(prefix: str, *extras: str) -> None:
    # PyPI's torchvision would bring its own PyTorch.
    wanted = PACKAGES + ["torchvision * cpu*"] * ("torchvision" in extras)
    await install(await solve(["conda-forge"], wanted, virtual_packages=VirtualPackage.detect()), prefix)


asyncio.run(main(*sys.argv[1:]))
