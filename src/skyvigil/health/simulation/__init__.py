"""Synthetic data with its ground truth."""
