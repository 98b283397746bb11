"""Firecracker, and QEMU as its emulated fallback, behind one interface."""
