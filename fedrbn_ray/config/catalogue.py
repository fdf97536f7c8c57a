"""What can be named, known without importing torch: methods, models and the paper's data."""

from collections.abc import Collection

# "The first three domains" must mean the ones that it means in the paper.
DOMAINS = {
    "digits": ("MNIST", "SVHN", "USPS", "SynthDigits", "MNIST_M"),
    "domainnet": ("real", "clipart", "infograph", "painting", "quickdraw", "sketch"),
}
METHODS = {
    "calfat": "fedrbn_ray.methods.calfat:CalFAT",
    "calfat-carry": "fedrbn_ray.methods.fatbn_carry:CalFATCarry",
    "fatavg": "fedrbn_ray.methods.baselines:FATAvg",
    "fatavg-dbn": "fedrbn_ray.methods.baselines:FATAvgDBN",
    "fatbn": "fedrbn_ray.methods.baselines:FATBN",
    "fatbn-carry": "fedrbn_ray.methods.fatbn_carry:FATBNCarry",
    "fatbn-carry-view": "fedrbn_ray.methods.fatbn_carry:FATBNCarryView",
    "fatbn-fgsm": "fedrbn_ray.methods.cheap:FATBNFGSM",
    "fatbn-free": "fedrbn_ray.methods.cheap:FATBNFree",
    "fatbn-nfgsm": "fedrbn_ray.methods.cheap:FATBNNFGSM",
    "fatprox": "fedrbn_ray.methods.baselines:FATProx",
    "fedrbn": "fedrbn_ray.methods.fedrbn:FedRBN",
    "fedrbn-own": "fedrbn_ray.methods.fedrbn_own:FedRBNOwn",
    "fedrob": "fedrbn_ray.methods.fedrob:FedRob",
    "mart": "fedrbn_ray.methods.baselines:MART",
    "sfat": "fedrbn_ray.methods.sfat:SFAT",
    "trades": "fedrbn_ray.methods.baselines:TRADES",
}
PAPER_METHODS = ("fedrbn", "fatbn", "fatavg", "fatavg-dbn", "fatprox", "fedrob")
WITH_OWN_LOSS = ("fedrob", "trades", "mart", "calfat", "calfat-carry")  # It ignores `at_loss`.
POISONINGS = {
    "none": "fedrbn_ray.poisoning.base:Poisoning",
    "label-flip": "fedrbn_ray.poisoning.label_flip:LabelFlip",
    "backdoor": "fedrbn_ray.poisoning.backdoor:Backdoor",
    "model-replacement": "fedrbn_ray.poisoning.backdoor:ModelReplacement",
    "sign-flip": "fedrbn_ray.poisoning.sign_flip:SignFlip",
    "alie": "fedrbn_ray.poisoning.alie:ALIE",
    "ipm": "fedrbn_ray.poisoning.ipm:IPM",
    "non-finite": "fedrbn_ray.poisoning.non_finite:NonFinite",
    "bn-statistics": "fedrbn_ray.poisoning.bn_statistics:BNStatistics",
    "bn-mimic": "fedrbn_ray.poisoning.bn_statistics:BNMimic",
    "bn-adaptive": "fedrbn_ray.poisoning.bn_statistics:BNAdaptive",
}
# These are told f, how many are malicious, and need 2f users in a round and so many more.
COUNTING = {"trimmed-mean": 1, "krum": 3, "multi-krum": 3}
AGGREGATORS = ("mean", "median", *COUNTING, "geometric-median", "clipped-mean")
ATTACKS = ("fgsm", "pgd", "cw", "pgd-l2", "square", "autoattack", "transfer", "corruptions")
# What the extras of these names install.
ATTACK_PACKAGES = {"autoattack": "pyautoattack", "corruptions": "imagecorruptions"}
CORRUPTIONS = (
    *("gaussian-noise", "shot-noise", "impulse-noise"),
    *("defocus-blur", "glass-blur", "motion-blur", "zoom-blur"),
    *("snow", "frost", "fog", "brightness"),
    *("contrast", "elastic-transform", "pixelate", "jpeg-compression"),
)

MODELS = {
    "small": "fedrbn_ray.models.architectures:small",
    "digit-net": "fedrbn_ray.models.architectures:digit_net",
    "alexnet": "fedrbn_ray.models.architectures:alexnet",
    "nin": "fedrbn_ray.models.architectures:nin",
    "calfat-cnn": "fedrbn_ray.models.architectures:calfat_cnn",
    "cifar-resnet18": "fedrbn_ray.models.architectures:cifar_resnet18",
    "preact-resnet18": "fedrbn_ray.models.architectures:preact_resnet18",
    "wrn-28-10": "fedrbn_ray.models.architectures:wrn_28_10",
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
    "cifar10": ["https://www.cs.toronto.edu/~kriz/cifar-10-python.tar.gz"],
}
# FedBN's three have only the hash that their host sends.
HASHES = {
    # From TensorFlow Datasets: image_classification/domainnet/checksums.tsv, at 90b6623.
    "clipart.zip": "sha256:f8f248a3e8bbc9868c523ae24e6601b4c2ad102afc60c0efeb4f3255df22354d",
    "painting.zip": "sha256:fa47e6d405503ea0286cabd767f176bd30e988b63ddd7b9db16cf030c9770015",
    "infograph.zip": "sha256:891e14f476317e97b6f06d6498c11d0a5b8d0c8b57210765ed9beb072da611fa",
    "quickdraw.zip": "sha256:9f37df2a8c3733703dbb35ad9964202a65f675ca30137756457537536b485d84",
    "real.zip": "sha256:d7fe010b430c5b510f85d657d38c4a1924822695fabea4fef57bd00dba251d63",
    "sketch.zip": "sha256:23a7dbae7016b343e934399beaa8a68728fb5e570ebe2c71df9b75cf91c499fc",
    # From torchvision 0.29's datasets/cifar.py, as is the address.
    "cifar-10-python.tar.gz": "md5:c58f30108f718f92721af3b95e74349a",
}


def benchmark_of(domains: Collection[str]) -> str | None:
    """Returns the benchmark that all of these domains belong to."""
    return next((name for name, known in DOMAINS.items() if set(domains) <= set(known)), None)


def in_order(domains: Collection[str]) -> list[str]:
    """Returns the paper's own domains in its order, and any others by name."""
    benchmark = benchmark_of(domains)
    return sorted(domains, key=DOMAINS[benchmark].index) if benchmark else sorted(domains)
