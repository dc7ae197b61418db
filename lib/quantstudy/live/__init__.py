"""Servers that stay up in a notebook, and a study's own steps on them."""
