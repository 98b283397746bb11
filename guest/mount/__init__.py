"""The guest side of the workspace: a FUSE file system over the host folder."""
