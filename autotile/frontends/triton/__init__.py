"""Reads an unchanged Triton kernel by running its text on shapes. Nothing of the user's file is ever executed."""
