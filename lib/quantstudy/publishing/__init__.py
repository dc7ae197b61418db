"""Handing a run on: exports to deploy, and reports to publish."""
