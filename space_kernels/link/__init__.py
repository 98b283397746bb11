"""The resumable link between host and guest. It does no I/O, and both ends run it."""
