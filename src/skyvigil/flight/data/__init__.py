"""Autopilot logs and tables to tensors."""
