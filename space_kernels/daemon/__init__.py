"""The per-user process that owns every VM, and wires the other packages together."""
