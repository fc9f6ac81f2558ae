"""Reads whole slides and their annotations, and divides them into tiles. It imports no model."""
