"""Tables, figures and the page, from run folders alone. Imports neither torch nor Ray."""
