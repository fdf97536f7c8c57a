"""What the commands share: their flags, their flow and their exit status."""
