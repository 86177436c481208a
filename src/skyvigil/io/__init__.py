"""Files in and out: discovery, size limits, timestamps, tables and output directories."""
