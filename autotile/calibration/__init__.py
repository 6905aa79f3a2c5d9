"""Fits a target to timings from a device. docs/guides/calibrate.md describes it."""
