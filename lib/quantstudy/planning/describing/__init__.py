"""What a finished plan says of itself: its needs, its duration and its text."""
