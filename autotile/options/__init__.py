"""The options that the commands and the Python functions share."""
