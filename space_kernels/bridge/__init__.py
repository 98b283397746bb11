"""The process that a kernelspec's `argv` starts, for clients that do not use provisioners."""
