"""Hashing, sorting and joining of coordinates."""
