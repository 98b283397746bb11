"""All that the daemon keeps for one user."""
