"""What the tests share: tiny checkpoints and real-looking media."""
