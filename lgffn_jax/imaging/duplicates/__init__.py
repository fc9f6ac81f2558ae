"""Detects near-duplicates: images that show the same tissue."""
