"""The ways in which data is stored, one to a file. `loading.py` lists them."""
