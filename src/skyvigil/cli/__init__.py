"""The command line: parses arguments, composes a config and calls a task's verb."""
