"""Writes figures, HTML reports and tables from computed results."""
