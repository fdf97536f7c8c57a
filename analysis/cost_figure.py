"""Draw RA against MACs."""

from fedrbn_ray.cli.analysis import figure_script

if __name__ == "__main__":
    figure_script("cost", __doc__)
