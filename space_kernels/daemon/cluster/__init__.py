"""What a kernel needs to move between hosts that share a bucket."""
