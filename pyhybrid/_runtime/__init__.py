"""Caches, memory, and what torch is doing around a call."""
