"""`flowlm plan`: what a recipe will cost, before anything is spent."""
