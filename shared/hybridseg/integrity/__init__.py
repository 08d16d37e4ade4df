"""Checking a data set before training and scoring: unreadable cases, copies and leaks."""
