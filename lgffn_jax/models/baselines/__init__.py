"""Defines the baseline networks that the paper compares LGFFN with."""
