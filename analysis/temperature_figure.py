"""Draw RA and SA against the similarity temperature."""

from fedrbn_ray.cli.analysis import figure_script

if __name__ == "__main__":
    figure_script("temperature", __doc__)
