"""Timing requests."""
