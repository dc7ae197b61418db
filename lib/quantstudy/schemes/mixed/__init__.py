"""Mixed precision: its units, and the choice of a format for each."""
