"""The daemon's socket, and what an admin sees of it."""
