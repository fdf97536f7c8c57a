"""What malicious users do in training. Each attack is a subclass of `Poisoning`."""
