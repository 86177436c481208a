"""Everything between orbit states and nodes, as modules that TorchScript can export."""
