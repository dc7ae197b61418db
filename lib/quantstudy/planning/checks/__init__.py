"""Why a variant cannot run, found before any server starts, and what would let it."""
