"""Sweeps and surveys: many jobs from one command."""
