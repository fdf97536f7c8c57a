"""Methods: what a user does with one mini-batch, and which state is theirs."""
