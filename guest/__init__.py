"""What runs inside the VM. It needs only the standard library."""
