# SFAT against plain federated adversarial training. With --preset cifar10-sfat, its paper's table.
method: [fatavg, sfat]
