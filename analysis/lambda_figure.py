"""Draw RA and SA against lambda."""

from fedrbn_ray.cli.analysis import figure_script

if __name__ == "__main__":
    figure_script("lambda", __doc__)
