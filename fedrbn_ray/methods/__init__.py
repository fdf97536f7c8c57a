"""The hooks of a method, and the built-in methods that `config/catalogue.py` names."""
