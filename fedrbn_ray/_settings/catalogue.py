"""The built-in methods and models, as import paths, so that naming one does not import torch."""

METHODS = {
    "fedrbn": "fedrbn_ray._methods.fedrbn:FedRBN",
    "fatbn": "fedrbn_ray._methods.fat:FATBN",
    "fatavg": "fedrbn_ray._methods.fat:FATAvg",
    "fatavg-dbn": "fedrbn_ray._methods.fat:FATAvgDBN",
}

MODELS = {
    "small": "fedrbn_ray._models.small:small",
}
