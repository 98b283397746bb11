"""The Python interface, for agents and scripts. `space_kernels` exports its public names."""
