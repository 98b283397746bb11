#!/bin/busybox sh
# The test host's initramfs: a Debian root under a writable layer, then /work/command in it.
set -e
/bin/busybox --install -s /bin
mkdir -p /dev /lower /work /new
mount -t devtmpfs dev /dev
for module in /modules/*.ko; do insmod "$module"; done
mount -t squashfs -o ro /dev/vda /lower
mount -t ext4 -o noatime,noinit_itable /dev/vdb /work
mkdir /work/upper /work/overlay
mount -t overlay -o lowerdir=/lower,upperdir=/work/upper,workdir=/work/overlay root /new
mkdir -p /new/work /dev/shm /dev/pts
mount -t tmpfs shm /dev/shm
mount -t devpts pts /dev/pts
mount -t proc proc /new/proc
mount -t sysfs sys /new/sys
mount -t cgroup2 -o favordynmods cgroup2 /new/sys/fs/cgroup
mount --bind /work/tmp /new/tmp
mount --move /work /new/work
mount --move /dev /new/dev
ln -s /proc/self/fd /new/dev/fd
ip link set lo up
touch /new/etc/resolv.conf
echo "127.0.0.1 localhost" > /new/etc/hosts
cp /bin/busybox /new/work/busybox
exec switch_root /new /bin/sh -c 'sh /work/command; echo $? > /work/out/status; sync; /work/busybox reboot -f'
