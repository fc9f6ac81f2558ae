"""Provides domain-independent utilities: errors, files, tables, console and process settings."""
