"""Readers and writers for single files."""
