"""Draw RA and SA for each single AT domain, as in the paper's second figure."""

from fedrbn_ray.cli.analysis import figure_script

if __name__ == "__main__":
    figure_script("at_domain", __doc__)
