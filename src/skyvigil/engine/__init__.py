"""Infrastructure for every model: configuration, devices, training, checkpoints and export."""
