"""Which host may run a kernel: leases in a bucket, and the fence that enforces them."""
