"""What people change in the labels, read back into the store."""
