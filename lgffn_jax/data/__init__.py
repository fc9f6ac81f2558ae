"""Turns files into batches: reads a manifest, decodes its images once, splits and loads them."""
