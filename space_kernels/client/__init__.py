"""A client's side of the daemon's socket."""
