"""Runs the paper's command end to end, from download to report, on a synthetic archive."""
