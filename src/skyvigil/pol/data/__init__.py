"""Orbit histories and labels to tensors."""
