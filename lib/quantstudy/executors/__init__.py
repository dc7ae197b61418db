"""Where a study's stages run: on this machine or on a Ray cluster."""
