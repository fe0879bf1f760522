"""Which arrays a stream's batches have, and the loop that makes them."""
