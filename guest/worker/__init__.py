"""A process beside the kernel that runs commands and reads and writes files, for the host."""
