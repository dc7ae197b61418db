"""What a variant will take and can reach. A report shows only what was measured."""
