"""The host side of the workspace, and the calls that the guest makes to it."""
