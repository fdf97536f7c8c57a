"""FedRBN as a user would write it without this project. Nothing here imports `fedrbn_ray`."""
