"""The detector: plain `nn.Module`s and tensor functions that TorchScript can export."""
