"""Implements the training step and loop, augmentation, checkpoints and TensorBoard logging."""
