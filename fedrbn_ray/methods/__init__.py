"""Methods, one to a file. `fatbn_fgsm.py` is `--method fatbn-fgsm`, and needs no other entry."""
