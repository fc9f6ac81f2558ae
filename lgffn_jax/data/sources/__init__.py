"""Reads each kind of DATA argument into a manifest."""
