"""Ends the five ZMQ channels on the host, and relays their messages to and from a guest."""
