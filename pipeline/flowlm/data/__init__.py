"""Tables, token and feature shards, sample order."""
