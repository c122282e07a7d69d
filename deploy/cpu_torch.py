"""`cpu_torch.py PREFIX [EXTRA...]` installs Python and PyTorch's CPU build from conda-forge, for the image.

PyPI has only the CUDA build, which with its libraries takes over 5 GB.
"""

import asyncio
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from rattler import VirtualPackage, install, solve

# The generic build uses OpenBLAS. MKL would add 600 MB, and has no build for ARM.
PACKAGES = ["python 3.12.*", "pip", "pytorch * cpu_generic*", "libblas * *openblas"]


async def install_into(prefix: Path, packages: list[str]) -> None:
    chosen = await solve(["conda-forge"], packages, virtual_packages=VirtualPackage.detect())
    # With a shared cache, `strip` would rewrite the libraries that it runs on, through their hard links.
    with TemporaryDirectory() as cache:
        await install(chosen, prefix, cache_dir=Path(cache))


def trim(prefix: Path) -> None:
    """Symbols, headers and the packages' own tests take 400 MB."""
    for folder in [prefix / "include", prefix / "share/terminfo", *prefix.glob("lib/**/tests")]:
        shutil.rmtree(folder, ignore_errors=True)
    for file in [*prefix.glob("lib/**/*.a"), *prefix.glob("lib/*.bak")]:
        file.unlink()
    libraries = [file for file in prefix.glob("lib/**/*.so*") if not file.is_symlink() and file.stat().st_size > 2**19]
    with TemporaryDirectory() as tools:
        asyncio.run(install_into(Path(tools), ["binutils"]))
        subprocess.run([f"{tools}/bin/strip", "--strip-unneeded", prefix / "bin/python3.12", *libraries], check=True)


target, *extras = sys.argv[1:]
# PyPI's torchvision would bring its own PyTorch.
asyncio.run(install_into(Path(target), PACKAGES + ["torchvision * cpu*"] * ("torchvision" in extras)))
trim(Path(target))
