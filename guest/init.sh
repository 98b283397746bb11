#!/bin/busybox sh
# The initramfs: loads the drivers, then hands over to the agent on its own disk.
set -e
/bin/busybox mkdir -p /dev /agent
/bin/busybox mount -t devtmpfs dev /dev
for module in /modules/*.ko; do
    /bin/busybox insmod "$module"
done
/bin/busybox mount -t squashfs -o ro /dev/vda /agent
/bin/busybox mount -t tmpfs -o mode=755 run /agent/run
/bin/busybox mount --move /dev /agent/dev
/bin/busybox cp -r /code /agent/run/code
export PYTHONPATH=/run/code LANG=C.UTF-8
exec /bin/busybox switch_root /agent /usr/bin/python3 -m guest.main
