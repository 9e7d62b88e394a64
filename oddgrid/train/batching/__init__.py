"""From replies to padded micro-batches of token trees, in few shapes."""
