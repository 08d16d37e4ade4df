"""Benchmarks of hybridseg against baseline implementations."""
