"""The space-kernels command. Only this package turns an error into an exit status."""
