"""What models use while they train: validation, the training loop, batches, losses, optimizers and devices."""
