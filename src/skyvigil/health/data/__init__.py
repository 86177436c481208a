"""Telemetry tables and labels to tensors."""
