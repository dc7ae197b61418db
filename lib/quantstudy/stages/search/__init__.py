"""Finding the recipe of an `auto` scheme, by scoring its layers and serving candidates."""
