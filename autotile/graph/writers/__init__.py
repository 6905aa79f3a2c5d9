"""Graphs and schedules as files."""
