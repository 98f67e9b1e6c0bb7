"""`flowlm bench`: this machine's speed at ELF-REG's true shapes, with random weights and no download."""
