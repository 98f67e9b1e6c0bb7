"""One HTML page that compares runs. Nothing here imports torch."""
