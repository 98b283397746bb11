"""Builds and keeps the read-only disks and the Linux that guests boot."""
