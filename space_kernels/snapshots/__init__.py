"""The encrypted snapshot store. docs/snapshot-format.md describes what it writes."""
