"""Which variants can run, with what command, and in which groups. Reads configs alone."""
