"""What the commands share: their flags and their exit status."""
