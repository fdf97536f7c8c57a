"""What can be named: methods and models by import path, which spares torch, and data by URL."""

PAPER_METHODS = {
    "fedrbn": "fedrbn_ray._methods.fedrbn:FedRBN",
    "fatbn": "fedrbn_ray._methods.fat:FATBN",
    "fatavg": "fedrbn_ray._methods.fat:FATAvg",
    "fatavg-dbn": "fedrbn_ray._methods.fat:FATAvgDBN",
    "fatprox": "fedrbn_ray._methods.fatprox:FATProx",
    "fedrob": "fedrbn_ray._methods.fedrob:FedRob",
}
METHODS = PAPER_METHODS | {
    "trades": "fedrbn_ray._methods.trades:TRADES",
    "mart": "fedrbn_ray._methods.mart:MART",
    "sfat": "fedrbn_ray._methods.sfat:SFAT",
    "calfat": "fedrbn_ray._methods.calfat:CalFAT",
    "fatbn-fgsm": "fedrbn_ray._methods.fatbn_fgsm:FATBNFGSM",
}

MODELS = {
    "small": "fedrbn_ray._models.small:small",
    "digit-net": "fedrbn_ray._models.digit_net:digit_net",
    "alexnet": "fedrbn_ray._models.alexnet:alexnet",
}

# The addresses are those that FedBN's README links.
_FEDBN = "https://huggingface.co/datasets/Jemary/FedBN_Dataset/resolve/main"
_DOMAINNET = "https://csr.bu.edu/ftp/visda/2019/multi-source"

# FedBN's own archive comes first. Any others hold the photos that it lists.
ARCHIVES = {
    "digits": [f"{_FEDBN}/digit_dataset.zip"],
    "office-caltech-10": [f"{_FEDBN}/office_caltech_10_dataset.zip"],
    "domainnet": [
        f"{_FEDBN}/domainnet_dataset.zip",
        *(f"{_DOMAINNET}/groundtruth/{name}.zip" for name in ("clipart", "painting")),
        *(f"{_DOMAINNET}/{name}.zip" for name in ("infograph", "quickdraw", "real", "sketch")),
    ],
}
