"""What can be named, known without importing torch: methods, models and the paper's data."""

from collections.abc import Collection

from fedrbn_ray.utils.source import PACKAGE

# "The first three domains" must mean the ones that it means in the paper.
DOMAINS = {
    "digits": ("MNIST", "SVHN", "USPS", "SynthDigits", "MNIST_M"),
    "domainnet": ("real", "clipart", "infograph", "painting", "quickdraw", "sketch"),
}
_NO_METHODS = ("base", "divergence", "registry", "views")
METHODS = [
    file.stem.replace("_", "-")
    for file in sorted(PACKAGE.glob("methods/[a-z]*.py"))
    if file.stem not in _NO_METHODS
]
PAPER_METHODS = ("fedrbn", "fatbn", "fatavg", "fatavg-dbn", "fatprox", "fedrob")

MODELS = {
    "small": "fedrbn_ray.models.small:small",
    "digit-net": "fedrbn_ray.models.digit_net:digit_net",
    "alexnet": "fedrbn_ray.models.alexnet:alexnet",
}
TIMM = "timm/"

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


def benchmark_of(domains: Collection[str]) -> str | None:
    """The benchmark that all of these domains belong to."""
    return next((name for name, known in DOMAINS.items() if set(domains) <= set(known)), None)


def in_order(domains: Collection[str]) -> list[str]:
    """The paper's order for its own domains, and by name for any others."""
    benchmark = benchmark_of(domains)
    return sorted(domains, key=DOMAINS[benchmark].index) if benchmark else sorted(domains)
