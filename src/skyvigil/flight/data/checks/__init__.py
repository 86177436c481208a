"""Consistency checks between a flight's sensors."""
