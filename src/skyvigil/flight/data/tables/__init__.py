"""Interpretation of a flight table: the meaning, unit and axes of each column."""
