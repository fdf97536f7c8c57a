"""Draw the scores of AT users beside those of ST users, by domain."""

from fedrbn_ray.cli.analysis import figure_script

if __name__ == "__main__":
    figure_script("domains", __doc__)
