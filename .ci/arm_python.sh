#!/usr/bin/env bash
# arm_python.sh FOLDER WHEEL makes FOLDER/python: Debian's 64-bit ARM Python under QEMU, with a client's packages alone.
set -euo pipefail
folder=$1 wheel=$2

debootstrap --download-only --arch=arm64 --variant=minbase --include=python3 bookworm "$folder" >/dev/null
for package in "$folder"/var/cache/apt/archives/*.deb; do dpkg-deb --fsys-tarfile "$package"; done |
    tar --extract --ignore-zeros --keep-directory-symlink --directory "$folder"
# The last PyTorch whose ARM wheel on PyPI is a CPU build that runs on a Raspberry Pi 4.
"$(dirname "$0")/../.venv/bin/uv" pip install --quiet --python-version 3.11 --python-platform aarch64-manylinux_2_35 \
    --python "$(dirname "$0")/../.venv/bin/python" --only-binary :all: --compile-bytecode --target "$folder/packages" \
    torch==2.9.1 "$wheel"

cat >"$folder/python" <<END
#!/bin/sh
export PYTHONHOME="$folder/usr" PYTHONPATH="$folder/packages"
exec qemu-aarch64-static -cpu cortex-a72 -L "$folder" "$folder/usr/bin/python3.11" "\$@"
END
chmod +x "$folder/python"
