"""What a forward pass does, operator by operator."""
