"""The cycles, traffic and limits of a band, as functions of its tiles."""
