"""A process with a user's own rights, which serves that user's files to a system daemon's guests.

It is the only way in which that daemon reaches a user's folder.
"""
