"""The command line, recipes and launching."""
