"""Sky positions, known objects and submissions to the Minor Planet Center."""
