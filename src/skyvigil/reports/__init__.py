"""Report pages and their charts."""
