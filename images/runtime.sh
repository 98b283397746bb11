#!/bin/sh
# Turns the extracted packages in $1 into the agent's disk, and adds /boot.tar with Linux.
set -eu
cd "$1"
export APT_CONFIG="$MMDEBSTRAP_APT_CONFIG"

mkdir linux
cd linux
apt-get -o APT::Sandbox::User=root download \
    "$(apt-cache depends linux-image-cloud-amd64 | awk '/Depends: linux-image/ { print $2 }')"
dpkg-deb --extract linux-image-*.deb .
mv boot/vmlinuz-* vmlinuz
mv usr/lib/modules/*/kernel modules
cp ../usr/bin/busybox .
tar -cf ../boot.tar vmlinuz modules busybox
cd ..

mkdir -p proc sys dev run mnt
for folder in bin lib lib64 sbin; do
    [ -e "$folder" ] || ln -s "usr/$folder" "$folder"
done
chroot . /usr/bin/python3 -m compileall -q /usr/lib/python3.13
rm -rf linux usr/share/man usr/share/locale
