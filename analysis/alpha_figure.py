"""Draw a heat map of the similarity weights alpha."""

from fedrbn_ray.cli.analysis import figure_script

if __name__ == "__main__":
    figure_script("alpha", __doc__)
