"""Explains a model's predictions with Grad-CAM and attention maps."""
