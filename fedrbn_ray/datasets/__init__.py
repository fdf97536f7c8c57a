"""Images by domain, and their division among users. Imports neither torch nor Ray."""
