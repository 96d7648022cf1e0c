"""Structures, equations, joins and plans: which entries a tensor has, and which of them meet."""
