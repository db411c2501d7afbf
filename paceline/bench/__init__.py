"""The measurements behind `paceline bench`."""
