"""Training several networks under one pipeline, and comparing their scores."""
