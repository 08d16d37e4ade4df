"""Handing bundles on: out of the installed package, and into a zip for others."""
