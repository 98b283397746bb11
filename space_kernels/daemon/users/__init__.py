"""Each user's kernels, and what the config lets that user have."""
