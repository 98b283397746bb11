"""The porter: a process with a user's own rights and files, which serves a system daemon's guests.

It is the only way in which that daemon reaches a user's folder.
"""
