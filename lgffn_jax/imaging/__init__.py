"""Decodes, rescales and analyzes images, using their pixels alone."""
