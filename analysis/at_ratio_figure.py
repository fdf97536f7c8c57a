"""Draw RA and SA against the AT share, as in the paper's first figure."""

from fedrbn_ray.cli.analysis import figure_script

if __name__ == "__main__":
    figure_script("at_ratio", __doc__)
