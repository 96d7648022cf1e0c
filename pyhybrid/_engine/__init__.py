"""Expressions and their derivatives, and the eager, compiled and transformed routes to a kernel."""
