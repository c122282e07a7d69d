"""Fails if the wheel lacks a tracked source file, or installs anything outside `hedgerow`."""

import subprocess
import sys
import zipfile
from pathlib import Path

links = [path.name for path in Path("hedgerow").iterdir() if path.is_symlink()]
tracked = subprocess.check_output(["git", "ls-files", "hedgerow", *links], text=True).splitlines()
expected = {f"hedgerow/{path.removeprefix('hedgerow/')}" for path in tracked if not Path(path).is_symlink()}
packed = {name for name in zipfile.ZipFile(sys.argv[1]).namelist() if ".dist-info/" not in name}
if packed != expected:
    sys.exit(f"missing from the wheel: {sorted(expected - packed)}; unexpected: {sorted(packed - expected)}")
print(f"The wheel holds all {len(expected)} source files.")
