"""Resolving a bundle's config, the user's overrides and the data into immutable settings."""
