"""Figures and their intervals, computed from a run."""
