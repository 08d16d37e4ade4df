"""Training, inference and evaluation, as the bundles' configs start them."""
