"""What a kernel has done since each snapshot: its cells, their output and its changes to files."""
