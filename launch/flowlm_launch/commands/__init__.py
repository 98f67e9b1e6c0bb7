"""Subcommands. Handlers import what they need, so that `flowlm --help` stays instant."""
