"""Defines the networks that are used with pretrained weights: the ViT and the linear probe."""
