"""The modules that run at prediction, all of which TorchScript can export."""
