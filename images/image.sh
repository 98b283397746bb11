#!/bin/sh
# Runs inside a new image: installs the Python environment from /build and removes the host's traces.
set -eu
cd /build

/usr/bin/python3 -m venv /opt/space/python
pip() { /opt/space/python/bin/pip --disable-pip-version-check --no-cache-dir --no-input "$@"; }
for file in requirements-*.txt; do
    pip install --progress-bar off --no-compile --requirement "$file"
done
sh -ex commands.sh

# Packing sets every new file's time back, which would make bytecode compiled earlier look stale.
find /opt/space/python -name '*.py' -exec touch -h -d 2020-01-01 {} +
python3 -m compileall -qq -j 0 /opt/space/python || true  # some packages ship broken samples

# Otherwise every template would spend seconds listing fonts.
if [ -d /opt/space/python/lib/python3*/site-packages/matplotlib ]; then
    env -i HOME=/root /opt/space/python/bin/python -c 'import matplotlib.font_manager'
fi

cd /
rm -rf /build /etc/hostname /etc/hosts /etc/resolv.conf /etc/dpkg/dpkg.cfg.d/99mmdebstrap
