"""Fitting, calibrating and measuring the check of docs/distribution.md."""
