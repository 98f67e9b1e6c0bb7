"""Data jobs: a corpus to token shards, token shards to feature shards."""
