"""How a response forms along one trajectory, and how well a corrupted gold response is recovered."""
