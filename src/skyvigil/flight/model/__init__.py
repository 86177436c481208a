"""Everything from a history to a forecast, as modules that TorchScript can export."""
