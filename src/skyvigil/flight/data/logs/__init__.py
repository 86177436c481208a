"""One reader per log format. Each returns a `Log` of streams in SI units."""
