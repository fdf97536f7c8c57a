"""The paper's two benchmarks, by the name of their preset."""

from collections.abc import Collection

# "The first three domains" must mean the ones that it means in the paper.
DOMAINS = {
    "digits": ("MNIST", "SVHN", "USPS", "SynthDigits", "MNIST_M"),
    "domainnet": ("real", "clipart", "infograph", "painting", "quickdraw", "sketch"),
}


def benchmark_of(domains: Collection[str]) -> str | None:
    """The benchmark that all of these domains belong to."""
    return next((name for name, known in DOMAINS.items() if set(domains) <= set(known)), None)


def in_order(domains: Collection[str]) -> list[str]:
    """The paper's order for its own domains, and by name for any others."""
    benchmark = benchmark_of(domains)
    return sorted(domains, key=DOMAINS[benchmark].index) if benchmark else sorted(domains)
