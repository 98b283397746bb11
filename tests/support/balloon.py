"""The product gives the test host's Firecracker no balloon, since a guest could abuse it."""

from space_kernels.vmm import firecracker


def allow_on_any_release():
    """So that the lane tests the machine that users of a current release get."""
    firecracker.Firecracker.has_balloon = True
