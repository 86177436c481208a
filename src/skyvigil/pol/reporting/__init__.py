"""Results as tables and report pages."""
