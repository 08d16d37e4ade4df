"""Reading, writing and migrating a run."""
