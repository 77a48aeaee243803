"""The grower for a forest's usual settings. It searches eight features at once, one in each lane of a vector."""
