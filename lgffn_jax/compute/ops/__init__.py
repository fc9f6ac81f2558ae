"""Implements the networks' compute-intensive operations for each platform.

The model definitions call these through `Layer.ops`, and so are independent of the platform.
"""
