"""What a run stores: its plan, its records and their folder."""
