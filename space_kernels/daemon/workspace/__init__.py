"""Answers a guest's calls on its user's folder."""
