"""The mid-exposure time of each frame."""
