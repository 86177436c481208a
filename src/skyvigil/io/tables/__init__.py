"""Reading tables, and parsing their columns."""
