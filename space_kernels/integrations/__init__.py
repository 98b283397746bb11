"""Adapters for agent frameworks. Each module needs the extra of its name, and is public."""
