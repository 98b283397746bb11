"""Warm snapshots, and the pools of their clones."""
