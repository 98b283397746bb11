"""One kernel, from its start to its end."""
